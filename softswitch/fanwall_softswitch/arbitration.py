"""Which controller is primary: of those connected, the one with the highest election id."""

from dataclasses import dataclass

from finsy.proto import U128, p4r, rpc_code

from fanwall.rpc.connection import Call

from .status import Refused, invalid

MAX_CONTROLLERS = 16


@dataclass(eq=False)
class Controller:
    call: Call
    election_id: int = 0


class Arbitration:
    def __init__(self, device_id: int) -> None:
        self.primary: Controller | None = None
        self._device_id = device_id
        self._controllers: set[Controller] = set()

    def bid(self, controller: Controller, election_id: int) -> None:
        others = self._controllers - {controller}
        if controller in self._controllers and controller.election_id == election_id:
            return
        if len(others) >= MAX_CONTROLLERS:
            raise Refused(rpc_code.RESOURCE_EXHAUSTED, "too many controllers are connected")
        if any(other.election_id == election_id for other in others):
            raise invalid("Election id already exists")  # BMv2's text, which clients match
        controller.election_id = election_id
        self._controllers.add(controller)
        if not self._elect():
            self._notify(controller)

    def leave(self, controller: Controller) -> None:
        self._controllers.discard(controller)
        self._elect()

    def require_primary(
        self, request: p4r.WriteRequest | p4r.SetForwardingPipelineConfigRequest
    ) -> None:
        """With no controller connected, a request that has no election id may pass."""
        if self.primary is None:
            allowed = not request.HasField("election_id")
        else:
            allowed = U128.decode(request.election_id) == self.primary.election_id
        if not allowed:
            raise Refused(rpc_code.PERMISSION_DENIED, "Not primary")

    def _elect(self) -> bool:
        """Tells everyone if the primary changed, and returns whether it did."""
        before = self.primary
        self.primary = max(self._controllers, key=lambda each: each.election_id, default=None)
        if self.primary is before:
            return False
        for controller in self._controllers:
            self._notify(controller)
        return True

    def _notify(self, controller: Controller) -> None:
        assert self.primary is not None
        response = p4r.StreamMessageResponse()
        update = response.arbitration
        update.device_id = self._device_id
        update.election_id.CopyFrom(U128.encode(self.primary.election_id))
        if controller is self.primary:
            update.status.code, update.status.message = rpc_code.OK, "Is primary"
        else:
            update.status.code, update.status.message = rpc_code.ALREADY_EXISTS, "Is backup"
        controller.call.send(response.SerializeToString())
