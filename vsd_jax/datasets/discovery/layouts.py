"""The registry of directory layouts, each with a function that detects it and returns a reader per split."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from vsd_jax.datasets.annotations.classes import read_text
from vsd_jax.datasets.annotations.frame_matching import FrameLabel, FrameQuery
from vsd_jax.datasets.discovery import pairing, scanning
from vsd_jax.datasets.discovery.annotated_layouts import detect_adjacent_masks, detect_annotations
from vsd_jax.datasets.discovery.frame_grouping import strip_frame_number
from vsd_jax.datasets.discovery.label_verification import apply_labels
from vsd_jax.datasets.discovery.splits import SplitReaders, create_list_readers, has_split_directories, split_by_lists
from vsd_jax.datasets.frame_scan import THREAD_COUNT
from vsd_jax.datasets.shadow_pairs import derive_shadow_labels
from vsd_jax.datasets.types import FLOW_STEPS, LabelOptions, ScanResult
from vsd_jax.errors import InputError
from vsd_jax.media.directories import Directory
from vsd_jax.media.images import NUMBER_PATTERN, get_stem, index_by_stem, read_image
from vsd_jax.media.mask_files import MaskFile, to_binary_mask
from vsd_jax.media.masks import MaskSet, check_aspect_ratio
from vsd_jax.media.resize import resize
from vsd_jax.media.types import Mask
from vsd_jax.media.video import VideoFrames

LayoutDetector = Callable[[Directory], SplitReaders]  # returns {} for a directory of another layout
LabelDirectories = dict[str, Directory]  # the directories that mirror an image directory, by Sequence field

MASKS_PATTERN, IGNORE_PATTERN, DAVSOD_MASKS_PATTERN = "masks|labels", "ignore|devices", "GT_object_level|ground.?truth"
SHADOW_FREE_SUFFIX = re.compile(r"[-_](no[-_]?shadow|(shadow[-_]?)?free)$", re.IGNORECASE)
FBMS_BACKGROUND_REGIONS = {"marple2": (2, 4), "marple7": (2,), "marple10": (2,), "marple13": (2,)}  # static scenery
DUTS_INVALID_MASKS = re.compile(  # published masks of the wrong size, and duplicate masks
    r"(?i:DUTS-T[RE]-Mask).((ILSVRC2014_train_00023530|n01532829_13482|n04442312_17818)\.png"
    r"|(ILSVRC2012_test_00036002|sun_bcogaqperiljqupq)\.jpg)$"
)


@dataclass(frozen=True)
class Layout:
    name: str
    protocol: str
    description: str  # the expected files, for error messages
    detect: LayoutDetector
    ignored_is_background: bool = False
    has_mask_files: bool = True


def _read_stills(images: Directory, masks: Directory, options: LabelOptions) -> ScanResult:
    files, problems = index_by_stem(p for p in masks.list_files("masks") if not DUTS_INVALID_MASKS.search(p))
    scan = scanning.scan_as_stills(images).add_problems(problems)
    return pairing.attach_masks(scan, pairing.pair_by_stem(images, files), files.values(), options)


def _read_shadow_pairs(images: Directory, shadow_free: Directory, options: LabelOptions) -> ScanResult:
    """Reads still images whose masks and ignore masks are derived from shadow-free images of the same scenes."""

    @lru_cache(THREAD_COUNT)  # a pair's mask and ignore mask are loaded one after the other
    def derive_labels(free_path: str, image_path: str) -> tuple[Mask, Mask]:
        image, free_image = read_image(image_path), read_image(free_path)
        check_aspect_ratio(free_path, free_image.shape, image_path)
        return derive_shadow_labels(image, resize(free_image, image.shape[:2]))

    if options.classes:
        raise InputError(f"{images.path} has derived masks, without classes. Remove '@{options.classes[0]}'.")
    files, problems = index_by_stem(shadow_free.list_files())
    pairs = pairing.pair_by_stem(images, {SHADOW_FREE_SUFFIX.sub("", name): files[name] for name in files} | files)
    scan = scanning.scan_as_stills(images).add_problems(problems)
    scan = pairing.attach_files(scan, "masks", pairs, lambda *paths: derive_labels(*paths)[0].copy())
    scan = pairing.attach_files(scan, "ignore", pairs, lambda *paths: derive_labels(*paths)[1].copy())
    scan = pairing.attach_files(scan, "backgrounds", pairs, lambda free_path, _: read_image(free_path))
    return pairing.report_unpaired(scan, set(files.values()) - set(pairs.values()))


def _detect_stills(image_pattern: str, label_pattern: str, read: Callable, directory: Directory) -> SplitReaders:
    """Detects image directories beside label directories. The first group of each pattern is the split's name."""

    def index_by_split(pattern: str) -> dict[str, Directory]:
        children = directory.find_subdirectories(pattern)
        return {re.sub(pattern, r"\1", child.name, flags=re.I).lower(): child for child in children}

    images, labels = index_by_split(image_pattern), index_by_split(label_pattern)
    if len(images) == len(labels) == 1:
        return {None: partial(read, *images.values(), *labels.values())}
    names = images | labels if images and labels else {}
    return {name: partial(read, images.get(name, Directory()), labels.get(name, Directory())) for name in names}


def _detect_istd_pairs(directory: Directory) -> SplitReaders:
    has_masks = any(masks.has_frames() for masks in directory.find_subdirectories("(train|test)_B"))
    return {} if has_masks else _detect_stills("(train|test)_A", "(train|test)_C", _read_shadow_pairs, directory)


def _detect_shadow_directory(label_pattern: str, read: Callable, directory: Directory) -> SplitReaders:
    """Detects `shadow/` beside a label directory. Both may have a subdirectory per split."""
    if not (images := directory / "shadow") or not (labels := directory.find_subdirectory(label_pattern)):
        return {}
    if has_split_directories(images):
        return {split.name: partial(read, split, labels / split.name) for split in images.subdirectories}
    return split_by_lists(partial(read, images, labels), directory)


def _read_mirrored(
    images: Directory,
    labels: LabelDirectories,
    options: LabelOptions,
    get_video_name: Callable[[str], str] | None = None,
    video_files_only: bool = False,
) -> ScanResult:
    """Reads images, frame directories and video files, with labels at the same relative paths below `labels`."""
    paired = {}
    for field, directory in labels.items():
        kind = "flows" if field in FLOW_STEPS else "masks"
        paired[field] = pairing.pair_trees(Directory() if video_files_only else images, directory, kind)

    def scan_images(directory: Directory, name: str) -> ScanResult:
        if name and scanning.is_single_video(directory):
            return scanning.scan_as_video(directory, name)
        image_paths = directory.list_files()
        fields = {field for field, (pairs, _, _) in paired.items() if not pairs.keys().isdisjoint(image_paths)}
        get_name = (None if name else get_video_name) or (strip_frame_number if fields & FLOW_STEPS.keys() else None)
        prefix, has_masks = f"{name}/" if name else "", "masks" in fields
        return scanning.scan_flat_directory(directory, prefix, check_content=has_masks, get_video_name=get_name)

    if video_files_only:
        scan = scanning.scan_video_files(images)
    else:
        scan = scanning.merge_scans([scan_images(images, ""), scanning.scan_tree(images, scan_images)])
    has_video_files = any(isinstance(sequence.frames, VideoFrames) for sequence in scan.sequences)
    video_labels: list[FrameLabel] = []
    for field, (pairs, paths, problems) in paired.items():
        decode = MaskSet(paths, options.mask_values if field == "masks" else []).load
        load = pairing.load_flow if field in FLOW_STEPS else partial(pairing.load_mask, decode)
        scan = pairing.attach_files(scan.add_problems(problems), field, pairs, load)
        unpaired = sorted(set(paths) - set(pairs.values()))
        if has_video_files and field not in FLOW_STEPS:
            queries = (FrameQuery.from_label_file(path, labels[field].path) for path in unpaired)
            video_labels += pairing.create_mask_labels(queries, field, decode)
        else:
            scan = pairing.report_unpaired(scan, unpaired)
    return apply_labels(scan, video_labels, options) if video_labels else scan


def _find_label_directories(directory: Directory, split: str | None = None) -> LabelDirectories:
    for matches in directory.find_subdirectories(MASKS_PATTERN), directory.find_subdirectories(IGNORE_PATTERN):
        if len(matches) > 1:
            raise InputError(f"{directory.path} has both {matches[0].name}/ and {matches[1].name}/. Remove one.")
    masks, ignore = directory.find_subdirectory(MASKS_PATTERN), directory.find_subdirectory(IGNORE_PATTERN)
    flow = directory / "flow"
    forward, backward = flow / "forward", flow / "backward"
    if split is not None:
        masks, ignore = masks / split, ignore / split
        forward, backward = (flow / split / name or flow / name / split for name in ("forward", "backward"))
    return {"masks": masks, "ignore": ignore, "forward_flow": forward, "backward_flow": backward}


def _split_mirrored(directory: Directory) -> SplitReaders:
    """Returns readers of `images/` and its labels, split by its subdirectories or by lists."""
    images, masks = directory / "images", directory.find_subdirectory(MASKS_PATTERN)
    is_nested = any(child.subdirectories and not child.list_files() for child in masks.subdirectories)
    if is_nested or has_split_directories(images):
        labels = {split: _find_label_directories(directory, split.name) for split in images.subdirectories}
        return {split.name: partial(_read_mirrored, split, labels[split]) for split in labels}
    return split_by_lists(partial(_read_mirrored, images, _find_label_directories(directory)), directory)


def _detect_generic(directory: Directory) -> SplitReaders:
    masks = directory.find_subdirectory(MASKS_PATTERN)
    is_unsupported = not masks.has_frames() and any(child.list_files("others") for child in masks.walk())
    return _split_mirrored(directory) if directory / "images" and masks and not is_unsupported else {}


def _detect_video_files(directory: Directory) -> SplitReaders:
    videos = directory / "videos" or directory
    if not (directory.find_subdirectory(MASKS_PATTERN).has_frames() and videos.list_files("videos")):
        return {}
    read = partial(_read_mirrored, videos, _find_label_directories(directory), video_files_only=True)
    return split_by_lists(read, directory)


def _detect_voc(directory: Directory) -> SplitReaders:
    images, masks = directory / "JPEGImages", directory / "SegmentationClassPNG" or directory / "SegmentationClass"
    read = partial(_read_mirrored, images, {"masks": masks})
    return split_by_lists(read, directory) if images and masks.has_frames() else {}


def _detect_visha(directory: Directory) -> SplitReaders:
    has_videos = (directory / "labels").subdirectories and not has_split_directories(directory / "images")
    return _detect_generic(directory) if has_videos else {}


def _detect_visad(directory: Directory) -> SplitReaders:
    """Detects VISAD-DS's test split by `devices/`, and a flat, partly labelled training split by its test split."""
    if directory / "devices":
        return _detect_generic(directory)
    images, test = directory / "images", directory.parent / "test" if directory.name.lower() == "train" else Directory()
    is_partly_labelled = not directory / "masks" and len((directory / "labels").list_files()) < len(images.list_files())
    if not (is_partly_labelled and (test / "labels").subdirectories):
        return {}
    get_video_name = (lambda name: name[:-10]) if test / "devices" else strip_frame_number
    return {None: partial(_read_mirrored, images, _find_label_directories(directory), get_video_name=get_video_name)}


def _detect_davis(directory: Directory) -> SplitReaders:
    images, masks, lists = directory / "JPEGImages", directory / "Annotations", directory / "ImageSets"
    if not images.subdirectories:
        return {}
    if resolution := images / "480p" or images.find_subdirectory(r"\d+p|Full-Resolution"):
        images, masks = resolution, masks / resolution.name
    read = partial(_read_mirrored, images, {"masks": masks})
    year_lists = {"2016": lists / "2016" or lists / images.name, "2017": lists / "2017"}
    years = {year: create_list_readers(read, year_lists[year]) for year in year_lists}
    default = years["2016"] or years["2017"] or create_list_readers(read, lists) or {None: read}
    return default | {f"{year}-{name}": reader for year in years for name, reader in years[year].items()}


def _detect_video_directories(
    has_masks: Callable[[Directory], object], read: Callable, directory: Directory
) -> SplitReaders:
    """Detects one video directory that contains its own masks, or a directory of such videos."""

    def read_videos(options: LabelOptions) -> ScanResult:
        return scanning.merge_scans(
            read(video, options) if has_masks(video) else scanning.scan_as_video(video / "Imgs" or video, video.name)
            for video in ([directory] if has_masks(directory) else directory.subdirectories)
        )

    return {None: read_videos} if any(map(has_masks, [directory, *directory.subdirectories])) else {}


def _read_davsod_video(video: Directory, options: LabelOptions) -> ScanResult:
    masks = video / "GT_object_level" or video.find_subdirectory(DAVSOD_MASKS_PATTERN)
    files, problems = index_by_stem(masks.list_files("masks"))
    scan = scanning.scan_as_video(video / "Imgs", video.name).add_problems(problems)
    return pairing.attach_masks(scan, pairing.pair_by_stem(video / "Imgs", files), files.values(), options)


def _read_fbms_video(video: Directory, options: LabelOptions) -> ScanResult:
    """Pairs frames and masks by frame number. `_gt.ppm` takes precedence if a frame has both kinds of mask."""
    paths = sorted(path for path in (video / "GroundTruth").list_files("masks") if "PROB" not in get_stem(path))
    masks = {_parse_frame_number(path): path for path in paths}
    pairs = {image: masks[number] for image in video.list_files() if (number := _parse_frame_number(image)) in masks}
    scan = scanning.scan_as_video(video, video.name)
    if options.classes or not any(path.lower().endswith((".pgm", ".ppm")) for path in paths):
        return pairing.attach_masks(scan, pairs, masks.values(), options)
    load = partial(pairing.load_mask, partial(_decode_fbms_regions, _read_fbms_background_levels(video)))
    scan = pairing.attach_files(scan, "masks", pairs, load)
    return pairing.report_unpaired(scan, set(masks.values()) - set(pairs.values()))


def _read_fbms_background_levels(video: Directory) -> list[int] | None:
    """Returns the grey levels of the video's FBMS_BACKGROUND_REGIONS, or None if its definition file is missing."""
    regions = FBMS_BACKGROUND_REGIONS.get(video.name, ())
    text = "".join(read_text(path) for path in (video / "GroundTruth").list_files("others") if path.endswith("Def.dat"))
    levels = {int(region): int(level) for region, level in re.findall(r"Scale of region (\d+):\s*(\d+)", text)}
    return [levels[region] for region in regions if region in levels] if levels or not regions else None


def _decode_fbms_regions(background_levels: list[int] | None, path: str) -> Mask:
    """Returns all objects, which may have any colour. The background is white in .ppm files and black in .pgm."""
    if background_levels is None:
        raise InputError(
            f"{path} marks background regions as well as objects, and {Path(path).parents[1].name}Def.dat, which "
            "identifies them, is missing. Restore it, or use the copy of FBMS in the DAVSOD benchmark."
        )
    background: list = ["#ffffff"] if path.lower().endswith(".ppm") else [0, *background_levels]
    return to_binary_mask(~MaskFile(path).match_values(background))


def _parse_frame_number(path: str) -> int | str:
    return int(numbers[-1]) if (numbers := NUMBER_PATTERN.findall(get_stem(path))) else get_stem(path)


def _detect_visal(directory: Directory) -> SplitReaders:
    def read(options: LabelOptions) -> ScanResult:
        files, problems = index_by_stem((directory / "GroundTruth").list_files("masks"))
        videos = (directory / "ViSal").subdirectories
        scan = scanning.merge_scans(scanning.scan_as_video(video, video.name) for video in videos)
        pairs = {image: mask for video in videos for image, mask in pairing.pair_by_stem(video, files).items()}
        owners = {mask: image for image, mask in pairs.items()}
        shared = [image for image, mask in pairs.items() if owners[mask] != image]
        conflicts = [f"{pairs[image]} matches both {image} and {owners[pairs[image]]}. Rename one." for image in shared]
        return pairing.attach_masks(scan.add_problems([*problems, *conflicts]), pairs, files.values(), options)

    return {None: read} if directory / "ViSal" and (directory / "GroundTruth").list_files() else {}


def _detect_unlabelled(directory: Directory) -> SplitReaders:
    """Accepts `images/` alone, or any tree of video files and frame directories."""
    ignore = directory.find_subdirectory(IGNORE_PATTERN)
    children = [child for child in directory.subdirectories if child.has_frames() and child is not ignore]
    if children == [directory / "images"] and not directory.list_files("videos"):
        return _split_mirrored(directory)
    return {None: lambda _options: scanning.scan_unlabelled(directory)}


def _create_annotation_layout(name: str, description: str) -> Layout:
    return Layout(name, "stict", description, partial(detect_annotations, name), has_mask_files=False)


_detect_sbu = partial(_detect_stills, "()ShadowImages", "()ShadowMasks", _read_stills)
_detect_istd = partial(_detect_stills, "(train|test)_A", "(train|test)_B", _read_stills)
_detect_duts = partial(_detect_stills, "(DUTS-T[RE])-Image", "(DUTS-T[RE])-Mask", _read_stills)
_detect_ecssd = partial(_detect_stills, "()images", "()ground_truth_mask", _read_stills)
_detect_srd = partial(_detect_stills, "(train|val|test)S", "(train|val|test)F", _read_shadow_pairs)
_detect_shadow_masks = partial(_detect_shadow_directory, "(shadow[-_ ]?)?masks?", _read_stills)
_detect_shadow_pairs = partial(_detect_shadow_directory, "shadow[-_ ]?free", _read_shadow_pairs)
_detect_davsod = partial(
    _detect_video_directories, lambda v: v / "Imgs" and v.find_subdirectory(DAVSOD_MASKS_PATTERN), _read_davsod_video
)
_detect_fbms = partial(_detect_video_directories, lambda v: v / "GroundTruth" and v.list_files(), _read_fbms_video)

LAYOUTS = (  # the first match is used
    Layout("SBU", "sbu", "ShadowImages/, ShadowMasks/", _detect_sbu),
    Layout("ISTD pairs", "sbu", "train_A/, train_C/", _detect_istd_pairs, has_mask_files=False),
    Layout("ISTD", "sbu", "train_A/, train_B/", _detect_istd),
    Layout("DUTS", "sod", "DUTS-TR-Image/, DUTS-TR-Mask/", _detect_duts),
    Layout("ECSSD", "sod", "images/, ground_truth_mask/", _detect_ecssd),
    Layout("Pascal VOC", "stict", "JPEGImages/, SegmentationClass/", _detect_voc),
    Layout("DAVIS", "davsod", "JPEGImages/480p/VIDEO/, Annotations/480p/VIDEO/, ImageSets/", _detect_davis),
    Layout("DAVSOD", "davsod", "VIDEO/Imgs/, VIDEO/GT_object_level/", _detect_davsod),
    Layout("ViSal", "davsod", "ViSal/VIDEO/, GroundTruth/", _detect_visal),
    Layout("FBMS", "davsod", "VIDEO/*.jpg, VIDEO/GroundTruth/", _detect_fbms),
    _create_annotation_layout("COCO", "images with a .json file beside them, or in annotations/"),
    _create_annotation_layout("CVAT", "images/ or a video file, annotations.xml"),
    _create_annotation_layout("LabelMe", "NAME.json beside NAME.jpg, or in labels/"),
    _create_annotation_layout("YOLO", "images/NAME.jpg, labels/NAME.txt"),
    Layout("VISAD", "stict", "images/VIDEO/, labels/VIDEO/, devices/VIDEO/", _detect_visad, ignored_is_background=True),
    Layout("ViSha", "stict", "images/VIDEO/, labels/VIDEO/", _detect_visha),
    Layout("your own", "stict", "images/ beside masks/ or labels/, flat or with VIDEO/ directories", _detect_generic),
    Layout("video files", "stict", "VIDEO.mp4, masks/VIDEO/NUMBER.png", _detect_video_files),
    Layout("side by side", "stict", "NAME_mask.png beside NAME.jpg", detect_adjacent_masks),
    Layout("SRD", "sbu", "trainS/, trainF/", _detect_srd, has_mask_files=False),
    Layout("shadow masks", "sbu", "shadow/, mask/", _detect_shadow_masks),
    Layout("shadow pairs", "sbu", "shadow/, shadow_free/", _detect_shadow_pairs, has_mask_files=False),
)
UNLABELLED = Layout("unlabelled", "stict", "video files or frame directories", _detect_unlabelled, has_mask_files=False)
