"""The service's settings, and who may call it. This imports no torch, so a mistake is refused at once."""

import hashlib
import ipaddress
import os
from dataclasses import dataclass, field
from pathlib import Path

from toposentry.errors import ToposentryError, check_positive

TOKEN_VARIABLE = "TOPOSENTRY_TOKEN"


def digest(token: bytes) -> bytes:
    """Return a token's hash. Hashes have equal lengths, so comparing them reveals nothing of the token."""
    return hashlib.sha256(token).digest()


def _token_digest() -> bytes | None:
    if (token := os.environ.get(TOKEN_VARIABLE)) is None:
        return None
    # An empty value is usually a secret that failed to load, and must not open the service.
    if not (token := token.strip()) or not (token.isascii() and token.isprintable()):
        raise ToposentryError(
            f"{TOKEN_VARIABLE} is empty or not plain ASCII; set it to the output of: openssl rand -hex 32"
        )
    return digest(token.encode())


@dataclass(frozen=True)
class Settings:
    """The options of `toposentry serve` that do not depend on where it listens.

    Attributes:
        file: The `.sentry` file, which is loaded again whenever it changes.
        model: The fitted model, if it is the user's own code or has moved.
        second_model: The same for the second model.
        detector: The user's own detector, as `package.module:Class`.
        device: Where to run the model.
        alpha: The false positive rate of each image's verdict.
        run_length: The least average number of clean images between false alarms.
        max_mb: The largest body, in MiB.
        queue: The most requests that may be waiting for a verdict.
        timeout: The seconds that a client has to send its body.
        state: The file that lets the `probing` alarm survive a restart. By default it lies beside `file`.
        token_digest: The hash of the token in the environment, or None if there is none.
    """

    file: str
    model: str | None = None
    detector: str | None = None
    device: str = "auto"
    alpha: float = 0.05
    run_length: float = 10_000
    max_mb: float = 32
    queue: int = 64
    timeout: float = 30
    second_model: str | None = None
    state: str | None = None
    token_digest: bytes | None = field(default_factory=_token_digest, init=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("max_mb", "queue", "timeout"):
            check_positive(f"--{name.replace('_', '-')}", getattr(self, name))

    @property
    def max_bytes(self) -> int:
        """The largest body, in bytes."""
        return int(self.max_mb * 2**20)

    @property
    def state_path(self) -> Path:
        """The absolute path of the state file."""
        return Path(self.state or f"{self.file}.serve").expanduser().absolute()

    def check_host(self, host: str) -> None:
        """Raise an error if other machines could reach a service on `host`, and there is no token."""
        if self.token_digest is None and not is_loopback(host):
            raise ToposentryError(
                f"other machines can reach '{host}', so callers must send a token; set the environment "
                f"variable {TOKEN_VARIABLE} to a long random secret, or use --host 127.0.0.1"
            )


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback address. Other names are never looked up."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
