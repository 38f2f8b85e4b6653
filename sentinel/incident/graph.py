"""The services, who owns them, and what depends on what. A set of services is a bit mask."""

from functools import cache
from typing import NamedTuple

WORKERS = DB, APP, NET, SEC = ("worker_db", "worker_app", "worker_net", "worker_sec")


class Service(NamedTuple):
    """One node of the graph."""

    owner: str
    traffic: int  # the damage of one step of outage
    needs: tuple[str, ...] = ()


SERVICES = {
    "postgres": Service(DB, 3),
    "redis": Service(DB, 1),
    "warehouse": Service(DB, 1, ("postgres",)),
    "dns": Service(NET, 2),
    "balancer": Service(NET, 2, ("dns",)),
    "gateway": Service(NET, 4, ("balancer", "auth")),
    "vault": Service(SEC, 1),
    "auth": Service(SEC, 3, ("vault", "redis")),
    "fraud": Service(SEC, 1, ("warehouse",)),
    "orders": Service(APP, 3, ("postgres", "dns")),
    "payments": Service(APP, 4, ("orders", "auth")),
    "search": Service(APP, 1, ("redis",)),
}
BIT = {name: 1 << index for index, name in enumerate(SERVICES)}
OWNED = {worker: tuple(name for name in SERVICES if SERVICES[name].owner == worker) for worker in WORKERS}
OWNER = {name: service.owner for name, service in SERVICES.items()}


@cache
def names(services: int) -> tuple[str, ...]:
    """The busiest first."""
    return tuple(sorted((name for name in SERVICES if BIT[name] & services), key=lambda name: -SERVICES[name].traffic))


@cache
def traffic(services: int) -> int:
    return sum(SERVICES[name].traffic for name in names(services))


@cache
def dependants(services: int) -> int:
    return sum(BIT[name] for name, service in SERVICES.items() if any(BIT[need] & services for need in service.needs))


def blast_radius(name: str | None) -> float:
    """The share of all traffic that an outage of this service can reach."""
    reached = BIT.get(name or "", 0)
    while dependants(reached) & ~reached:
        reached |= dependants(reached)
    return traffic(reached) / traffic(sum(BIT.values()))
