"""Who may see a request: our own backends and its member's always, and others only with consent."""

from typing import NamedTuple

from llm_server.accounts.caller import Caller
from llm_server.cluster.backend import Backend
from llm_server.cluster.model import Model
from llm_server.config.schema import TierSettings
from llm_server.database.keys import Key
from llm_server.errors import Forbidden
from llm_server.generation import Generation
from llm_server.tasks import Task


def has_consented(key: Key | None, tier: TierSettings) -> bool:
    """A no from the member or from their tier beats the other's yes."""
    answers = (key and key.lent, tier.lent)
    return True in answers and False not in answers and not (key and key.no_log)


class RoutingPolicy(NamedTuple):
    caller: Caller
    task: Task | None = None  # None asks about any plain request
    only_free: bool = False

    def allows(self, backend: Backend) -> bool:
        key, tier = self.caller.key, self.caller.tier
        if self.only_free:
            return self.caller.is_free_on(backend)
        if backend.trust == "own" or self.caller.lends(backend):
            return True
        if key and key.no_log:
            return False
        if backend.trust == "paid":
            return tier.lent is not False if tier.overflow is None else tier.overflow
        return self._is_safe_to_lend and has_consented(key, tier)

    def view(self, model: Model) -> Model:
        return model if model.trusts <= {"own"} and not self.only_free else model.where(self.allows)

    def require(self, model: Model) -> Model:
        """Returns the view, or raises if the model has backends and none may see the request."""
        if (view := self.view(model)).backends or not model.backends:
            return view
        if "lent" not in model.trusts:
            why = "your prompts may not go to a paid API"
        elif not self._is_safe_to_lend:
            why = "no request with tools goes to a GPU that another member lends"
        else:
            why = "lenders may not read your prompts. You can agree to that on your page, /me"
        message = f"The model {model.name} runs on none of this server's own backends, and {why}."
        raise Forbidden(message, code="model_not_allowed")

    @property
    def _is_safe_to_lend(self) -> bool:
        """A forged tool call would run on a member's machine, and a forged vector would spoil an
        index."""
        task = self.task
        return task is None or (isinstance(task, Generation) and not task.options.offered_tools)
