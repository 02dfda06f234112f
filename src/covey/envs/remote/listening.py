"""`listen:PORT`: simulators connect over TCP, and each copy borrows one of them."""

import atexit
import functools
import hmac
import ipaddress
import logging
import os
import socket
import time
from contextlib import suppress
from typing import Any

from covey.envs.remote.protocol import Line, is_readable, space_from
from covey.errors import CoveyError, RaisedError, UsageError

TOKEN = "COVEY_LISTEN_TOKEN"
_SECONDS_TO_GREET = 5

log = logging.getLogger("covey")


class Connection(Line):
    """Closing it only hands it back."""

    is_strict = True  # until it has greeted, so that no web page can pass for a simulator

    def __init__(self, name: str, link: socket.socket, idle: list["Connection"]) -> None:
        super().__init__(name, link, link.recv, link.sendall)
        link.settimeout(None)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.link, self._idle, self.greeting = link, idle, dict[str, Any]()

    def has_gone(self) -> bool:
        with suppress(OSError):
            return is_readable(self.link, 0) and not self.link.recv(1, socket.MSG_PEEK)
        return True

    def close(self) -> None:
        with suppress(CoveyError):
            if self.is_waiting:
                self.receive(_SECONDS_TO_GREET)
        if self.is_waiting:
            self.link.close()
        elif self not in self._idle:
            self._idle.append(self)


class Switchboard:
    """It lasts as long as the process, so that simulators stay from one call to the next."""

    def __init__(self, name: str) -> None:
        host, _, port = name.partition(":")[2].rpartition(":")
        if not port.isdecimal() or not 0 < int(port) < 65_536:
            raise UsageError(
                f"{name} should be listen:PORT or listen:HOST:PORT, as in listen:5555."
            )
        self._name, self._idle, self._token = name, list[Connection](), os.environ.get(TOKEN, "")
        self._spaces: Any = None  # of the first simulator
        try:
            family, *_, address = socket.getaddrinfo(
                host.strip("[]") or "127.0.0.1", port, type=socket.SOCK_STREAM
            )[0]
            if not (self._token or ipaddress.ip_address(address[0]).is_loopback):
                raise UsageError(
                    f"Other machines can reach {name}, so it needs a token. Put a secret into the"
                    f' variable {TOKEN}, and have each simulator greet with it as "token".'
                )
            self._server = socket.create_server(address, family=family)
        except OSError as error:
            raise UsageError(f"Cannot use {name}: {error.strerror}.") from None
        atexit.register(self.close)

    def connection(self, seconds: float | None) -> Connection:
        """It waits for one, by default for ever."""
        while self._idle:
            if not (found := self._idle.pop(0)).has_gone():
                return found
            found.link.close()
        began, is_told = time.monotonic(), False
        while True:
            if seconds and time.monotonic() - began > seconds:
                raise RaisedError(f"No simulator connected to {self._name} within --env-timeout.")
            if not is_readable(self._server, 0.5):
                if not is_told:
                    log.warning(
                        "Waiting for a simulator to connect to %s. Each copy needs its own.",
                        self._name,
                    )
                is_told = True
                continue
            with suppress(OSError):
                found = Connection(self._name, self._server.accept()[0], self._idle)
                if not (flaw := self._flaw(found)):
                    return found
                log.warning("A connection to %s was turned away: %s", self._name, flaw)
                found.send({"error": flaw.splitlines()[0], "close": True})
                found.link.close()

    def close(self) -> None:
        while self._idle:
            (each := self._idle.pop()).send({"close": True})
            each.link.close()
        self._server.close()

    def _flaw(self, new: Connection) -> str | None:
        try:
            new.greeting, new.is_strict = new.receive(_SECONDS_TO_GREET), False
        except CoveyError as error:  # what it quotes may hold the token
            first_line = str(error).splitlines()[0].removesuffix("Its last output:")
            return first_line if self._token else str(error)
        given = str(new.greeting.pop("token", "")).encode(errors="replace")
        if self._token and not hmac.compare_digest(given, self._token.encode(errors="replace")):
            return "its token is missing or wrong."
        if "covey" not in new.greeting:
            return "its first message is no greeting."
        spaces = [new.greeting.get(key) for key in ("observation_space", "action_space")]
        try:
            list(map(space_from, spaces))
        except UsageError as error:
            return str(error)
        self._spaces = self._spaces or spaces
        if spaces != self._spaces:
            return "its spaces are not those of the first simulator. To use them, start Covey anew."
        return None


switchboard = functools.cache(Switchboard)
