"""Request bodies, and errors in each API's shape."""

import json
import logging
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.responses import Response

from graftwork.errors import RunError, UserError

log = logging.getLogger(__name__)


class Refusal(UserError):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Body(BaseModel):
    """A field that is not declared is refused, so that none is ignored in silence."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())


class LooseBody(Body):
    """For bookkeeping, where a further field changes no result."""

    model_config = ConfigDict(extra="ignore")


Parsed = TypeVar("Parsed", bound=Body)


def parse(kind: type[Parsed], content: bytes) -> Parsed:
    try:
        return kind.model_validate_json(content)
    except ValidationError as error:
        finding = error.errors(include_input=False)[0]
        place, reason = ".".join(map(str, finding["loc"])), finding["msg"].removeprefix("Value error, ")
        if finding["type"] == "extra_forbidden":
            raise UserError(f"{place:.200} is not supported by this server. Leave it out.") from None
        raise UserError(f"{place or 'The body':.200}: {reason:.300}.") from None


def json_response(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


def explained(error: Exception) -> Refusal:
    """A fault of the server's own goes to its log, and the client is told no more than that."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, UserError | RunError):
        return Refusal(400 if isinstance(error, UserError) else 500, str(error))
    log.error("A call failed.", exc_info=error)
    return Refusal(500, f"The server failed with {type(error).__name__}. Its log has more.")


def openai_error(refusal: Refusal) -> dict[str, Any]:
    kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
    kind = kinds.get(refusal.status, "invalid_request_error")
    return {"error": {"message": str(refusal), "type": kind, "param": None, "code": refusal.code}}


def error_response(path: str, error: Exception) -> Response:
    refusal = explained(error)
    return json_response(
        {"detail": str(refusal)} if path.startswith("/api/") else openai_error(refusal), refusal.status
    )
