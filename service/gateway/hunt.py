"""`POST /hunt`: the incidents of an upload. They are not stored, and no alert is sent."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, partial
from typing import Annotated, Any

import polars as pl
from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from oddflow.addresses import HomeNet
from oddflow.behaviour.baseline import from_arrays
from oddflow.chunks import Upload
from oddflow.flow_json import flow_dicts
from oddflow.host_traffic import COUNTS, host_totals
from oddflow.hunting import Hunt, HuntOptions, hunt, scored
from oddflow.incidents.engine import Knowledge
from oddflow.incidents.incident import Incident
from oddflow.inputs import Batch, InputReader
from oddflow.models.results import Results
from oddflow.prefetch import Prefetch
from oddflow.records import SCHEMA
from oddflow.service.bus import Queue
from oddflow.service.bus.messages import SNAP_BYTES, Origin
from oddflow.service.bus.producer import Producer, Segment
from oddflow.service.gateway.core import Gateway
from oddflow.service.gateway.jobs import BatchError
from oddflow.service.gateway.routing import CAPTURE_BODY, problems
from oddflow.service.gateway.uploads import CLIENT_LEFT, ObjectSpool, Spool, in_thread, read_upload
from oddflow.service.http import RequestError
from oddflow.settings import SettingsError
from oddflow.traffic.heads import Heads

MAX_INCIDENTS, MAX_HOSTS, MAX_FLOWS = 1000, 1000, 10_000


class HuntedHost(BaseModel):
    ip: str
    name: str | None
    risk: float = Field(description="The rank of its highest incident.")
    incidents: int
    alerts: int
    flows: int
    bytes_sent: int
    bytes_received: int


class HuntSummary(BaseModel):
    packets: int
    flows: int
    incidents: int
    threshold: float
    model: str | None = Field(description="Null where the upload was its own baseline.")
    notes: list[str]


class Hunted(BaseModel):
    incidents: list[Incident] = Field(description=f"Highest rank first, up to {MAX_INCIDENTS}.")
    hosts: list[HuntedHost] = Field(description=f"Those at home, by risk, up to {MAX_HOSTS}.")
    flows: list[dict[str, Any]] = Field(description=f"Up to {MAX_FLOWS}, those of incidents first.")
    summary: HuntSummary


def hunt_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()

    @lru_cache(maxsize=2)  # to replay a baseline can take seconds
    def knowledge_of(model: str, home_net: tuple[str, ...]) -> Knowledge | None:
        contents = gateway.monitor.archives.contents(model)
        profiles = contents.profiles if contents else None
        return Knowledge.of(from_arrays(profiles), home_net, model) if profiles else None

    @router.post(
        "/hunt", responses=problems(400, 408, 413, 422, 429, 503), openapi_extra=CAPTURE_BODY
    )
    async def hunt_upload(
        request: Request,
        home_net: Annotated[
            list[str] | None, Query(description="The subnets at home, if not the service's own.")
        ] = None,
        own_baseline: Annotated[
            bool, Query(description="Leave the model aside, as for another network's traffic.")
        ] = False,
    ) -> Hunted:
        """Find the incidents in captures, Zeek logs or an eve.json, raw or multipart.

        With no model, the upload is its own baseline. A file that cannot be read costs only
        itself, and the summary notes it.
        """
        manager = gateway.monitor.incidents
        home = home_net or manager.options.home_net
        try:
            HomeNet(home)
        except SettingsError as error:
            raise RequestError(422, str(error).replace("--home-net", "home_net")) from None
        options = HuntOptions(home, manager.options.alerts_a_day, manager.rules)
        with gateway.admitted():
            worker = (await run_in_threadpool(gateway.workers)).newest
            files = await read_upload(request, gateway.limits.upload_bytes)

            def work(client_left: Callable[[], bool]) -> Hunted:
                knowledge = None if own_baseline else knowledge_of(worker.model, tuple(home or ()))
                is_scored = knowledge is not None and worker.card.calibrated
                return _hunt(gateway, files, knowledge, options, is_scored, client_left)

            return await in_thread(gateway.threads, request, work)

    return router


def _hunt(
    gateway: Gateway,
    files: Sequence[Spool],
    knowledge: Knowledge | None,
    options: HuntOptions,
    is_scored: bool,
    client_left: Callable[[], bool],
) -> Hunted:
    limit = gateway.limits.upload_bytes
    traffic = replace(gateway.traffic, snap_bytes=SNAP_BYTES, max_decompressed_bytes=limit)
    uploads = [Upload(file.name or "the upload", file.chunks) for file in files]
    reader = InputReader(uploads, traffic, skip_damaged=True)
    overview = _Overview(knowledge.profiles.home if knowledge else HomeNet(options.home_net))

    def batches() -> Iterator[Batch]:
        for heads, records in reader:
            if client_left():
                raise RequestError(CLIENT_LEFT, "the client left")
            overview.add(records)
            yield heads, records

    judge = partial(_score, gateway, client_left) if is_scored else None
    found, read = hunt(scored(batches(), judge), knowledge, options), reader.summary()
    return Hunted(
        incidents=found.incidents[:MAX_INCIDENTS],
        hosts=overview.hosts(found),
        flows=flow_dicts(overview.flows(found)),
        summary=HuntSummary(
            packets=read.packets,
            flows=read.flows,
            incidents=len(found.incidents),
            threshold=found.threshold,
            model=knowledge.model if knowledge else None,
            notes=[*read.notes, *found.notes],
        ),
    )


def _score(gateway: Gateway, client_left: Callable[[], bool], heads: Heads) -> list[Results]:
    with closing(Prefetch(iter([Segment(heads)]))) as feed:
        patience = gateway.limits.outage_seconds
        producer = Producer(
            gateway.bus, gateway.metrics, feed, Queue.UPLOAD, Origin.UPLOAD, patience=patience
        )
        try:
            results = [reply.results for reply in producer.replies(client_left)]
        finally:
            producer.abandon()
    if producer.failures:
        raise BatchError(f"a batch could not be scored: {producer.last_failure}")
    return results


class _Overview:
    """The flows that matter most and the busiest hosts, in bounded memory."""

    def __init__(self, home: HomeNet) -> None:
        self._home = home
        self._flows = ObjectSpool[pl.DataFrame]()
        self._totals = host_totals(SCHEMA.to_frame(), home)

    def add(self, records: pl.DataFrame) -> None:
        if len(ended := records.filter(pl.col("state") != "open")):
            self._flows.append(ended)
            totals = pl.concat([self._totals, host_totals(ended, self._home)])
            self._totals = totals.group_by("ip").sum().top_k(64 * MAX_HOSTS, by="flows")

    def flows(self, found: Hunt) -> pl.DataFrame:
        """Those of evidence, then others of its hosts, then any. Each pair gets a share."""
        incidents = found.incidents[:MAX_INCIDENTS]
        evidence = [each for incident in incidents for each in incident.evidence]
        pairs = [
            f"{each.src_ip} {other}" for each in evidence for other in (each.dest_ip, each.name)
        ]
        hosts = [ip for incident in incidents for ip in incident.hosts]
        in_evidence = pl.any_horizontal(
            pl.format("{} {}", "src_ip", other).is_in(pairs) for other in ("dest_ip", "name")
        )
        of_host = pl.any_horizontal(pl.col("src_ip", "dest_ip").is_in(hosts))
        order = [
            ~in_evidence.fill_null(False),
            ~of_host,
            pl.int_range(pl.len()).over("src_ip", "dest_ip"),
        ]
        kept = SCHEMA.to_frame()
        for flows in self._flows:
            kept = pl.concat([kept, flows]).sort(order, maintain_order=True).head(MAX_FLOWS)
        return kept.sort("start_ns")

    def hosts(self, found: Hunt) -> list[HuntedHost]:
        of_host: dict[str, list[Incident]] = {}
        for incident in found.incidents:
            for ip in incident.hosts:
                of_host.setdefault(ip, []).append(incident)
        hosts = [
            HuntedHost(
                ip=ip,
                name=found.name_of(ip),
                risk=max((each.severity_score for each in of_host.get(ip, ())), default=0),
                incidents=len(of_host.get(ip, ())),
                alerts=sum(each.alerted for each in of_host.get(ip, ())),
                **dict(zip(COUNTS, counts, strict=True)),
            )
            for ip, *counts in self._totals.select("ip", *COUNTS).rows()
        ]
        return sorted(hosts, key=lambda host: (-host.risk, -host.flows, host.ip))[:MAX_HOSTS]
