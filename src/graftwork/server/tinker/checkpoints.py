"""Lists, describes, deletes and hands out what was saved."""

import hmac
import secrets
import time
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse

from graftwork.errors import UserError
from graftwork.server.guard import DOWNLOADS
from graftwork.server.service import Service
from graftwork.server.store import EXTERNAL, SAMPLER, STATE, Address, RunRecord, expiry
from graftwork.server.tinker import bodies
from graftwork.server.tinker.sessions import Sessions
from graftwork.server.wire import Refusal, json_response, parse

_TYPES = {STATE: "training", SAMPLER: "sampler", EXTERNAL: "external"}
_LINK_SECONDS = 3600
_CHECKPOINT = "/training_runs/{run}/checkpoints/{kind}/{name}"


def checkpoint_routes(service: Service, sessions: Sessions) -> APIRouter:
    router, store, base, secret = APIRouter(), service.store, service.catalogue.base, secrets.token_bytes(32)

    def saved(run: str | None = None) -> list[Address]:
        """Newest first."""
        found = (each for each in store.records if run in (None, each.run))
        return sorted(found, key=lambda each: store.records[each].time, reverse=True)

    def runs() -> dict[str, RunRecord]:
        live = {key: run.record for session in sessions.open.values() for key, run in session.runs.items()}
        return {each.run: store.records[each].run for each in reversed(saved())} | live

    def require_run(key: str) -> RunRecord:
        if (record := runs().get(key)) is None:
            raise Refusal(404, f"There is no training run {key!r:.100}.")
        return record

    def checkpoint(address: Address) -> dict[str, Any]:
        return store.record(address).model_dump(mode="json", exclude={"run"}) | {
            "checkpoint_id": f"{address.kind}/{address.name}",
            "checkpoint_type": _TYPES[address.kind],
            "tinker_path": str(address),
            "size_bytes": sum(each.stat().st_size for each in store.files(address)),
            "base_model": base,
        }

    def training_run(key: str, record: RunRecord) -> dict[str, Any]:
        last = {each.kind: each for each in reversed(saved(key))}
        return {
            "training_run_id": key,
            "base_model": base,
            "model_owner": "local",
            "is_lora": True,
            "lora_rank": record.rank,
            "last_request_time": record.time.isoformat(),
            "last_checkpoint": checkpoint(last[STATE]) if STATE in last else None,
            "last_sampler_checkpoint": checkpoint(last[SAMPLER]) if SAMPLER in last else None,
            "user_metadata": record.user_metadata,
        }

    def signature(*parts: str) -> str:
        return hmac.new(secret, ascii(parts).encode(), "sha256").hexdigest()

    @router.get("/training_runs")
    async def list_runs(request: Request) -> Response:
        found = sorted(runs().items(), key=lambda item: item[1].time, reverse=True)
        page, cursor = _page(request, len(found))
        return json_response({"training_runs": [training_run(*each) for each in found[page]], "cursor": cursor})

    @router.get("/training_runs/{run}")
    async def describe_run(run: str) -> Response:
        return json_response(training_run(run, require_run(run)))

    @router.get("/training_runs/{run}/checkpoints")
    async def list_own(run: str) -> Response:
        require_run(run)
        return json_response({"checkpoints": list(map(checkpoint, saved(run)))})

    @router.get("/checkpoints")
    async def list_all(request: Request) -> Response:
        page, cursor = _page(request, len(found := saved()))
        return json_response({"checkpoints": list(map(checkpoint, found[page])), "cursor": cursor})

    @router.post("/weights_info")
    async def weights_info(request: Request) -> Response:
        run = store.record(Address.parse(parse(bodies.OfCheckpoint, await request.body()).tinker_path)).run
        return json_response({"base_model": base, "is_lora": True, "lora_rank": run.rank} | run.flags)

    @router.delete(_CHECKPOINT)
    async def delete(run: str, kind: str, name: str) -> Response:
        await service.catalogue.delete(Address(run, kind, name))
        return json_response({})

    @router.put(f"{_CHECKPOINT}/ttl")
    async def set_ttl(request: Request, run: str, kind: str, name: str) -> Response:
        store.set_expiry(Address(run, kind, name), expiry(parse(bodies.SetTtl, await request.body()).ttl_seconds))
        return json_response({})

    @router.get(f"{_CHECKPOINT}/external_weights_urls")
    async def links(request: Request, run: str, kind: str, name: str) -> Response:
        store.record(address := Address(run, kind, name))
        if kind == STATE:
            raise UserError(f"{address} is a training state, not a PEFT adapter. Use save_weights_external.")
        until = int(time.time()) + _LINK_SECONDS
        prefix = f"{str(request.base_url).rstrip('/')}{DOWNLOADS}{until}/{signature(str(until), *address)}"
        urls = {each.name: "/".join([prefix, *address, each.name]) for each in store.files(address)}
        return json_response({"urls": urls, "expires": datetime.fromtimestamp(until, UTC).isoformat()})

    @router.get("/downloads/{until}/{signed}/{run}/{kind}/{name}/{file}")
    async def download(until: str, signed: str, run: str, kind: str, name: str, file: str) -> Response:
        address = Address(run, kind, name)
        if not hmac.compare_digest(ascii(signed), ascii(signature(until, *address))) or int(until) < time.time():
            raise Refusal(403, "That link is wrong or has expired. Ask for a new one.")
        if (path := next((each for each in store.files(address) if each.name == file), None)) is None:
            raise Refusal(404, f"{address} has no such file.")
        return FileResponse(path)

    return router


def _page(request: Request, total: int) -> tuple[slice, dict[str, int]]:
    given = [request.query_params.get(key, default) for key, default in (("offset", "0"), ("limit", "100"))]
    if not all(each.isdecimal() and len(each) < 19 for each in given):
        raise UserError("offset and limit should be whole numbers.")
    offset, limit = map(int, given)
    return slice(offset, offset + limit), {"offset": offset, "limit": limit, "total_count": total}
