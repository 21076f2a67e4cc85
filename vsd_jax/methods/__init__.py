"""The registry of training methods. To add one, add a module to this package, a config, and an entry to `METHODS`."""

from vsd_jax.methods import moving_shadow, stict, strong, supervised, tenet
from vsd_jax.methods.base import Method
from vsd_jax.models.registry import NETWORKS
from vsd_jax.plugins import Registry


class _MethodRegistry(Registry[Method]):
    def __setitem__(self, name: str, method: Method) -> None:
        """Also registers `method.network` under `name`, if no registered network is a subclass of it."""
        super().__setitem__(name, method)
        if not any(issubclass(network, method.network) for network in NETWORKS.values()):
            NETWORKS.register(name, method.network)


METHODS = _MethodRegistry(
    "method",
    {
        "supervised": supervised.METHOD,
        "stict": stict.METHOD,
        "strong": strong.METHOD,
        "tenet": tenet.METHOD,
        "moving-shadow": moving_shadow.METHOD,
    },
)
register_method = METHODS.register
