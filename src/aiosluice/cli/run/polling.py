"""`--poll`: starting a row's job, unless an earlier run did, and following it to its end."""

from ..._aiohttp import Session
from ..._aiohttp.body import Body
from ..._jobs import Job
from ..._jobs.job import field
from ...errors import JobFailed
from ...providers._replies import may_have_run
from . import endings
from .flights import Flight
from .jobs import active_job
from .lines import REFUSED, SAVED, UNKNOWN
from .replies import RawReply
from .results import Result


class JobRunner:
    def __init__(self, api: Session, poll: str, background: bool) -> None:
        self._api, self._poll, self._background = api, poll, background
        self._a_job_ended = False  # which shows that --poll and --status-field are right

    async def run(self, flight: Flight) -> None:
        call = flight.group.calls[0]
        known = flight.all.results.jobs.get(call.row)
        job = await (self._api.attach(known.id, poll=self._poll) if known else self._submit(flight))
        if job is None:
            return
        flight.wait_again()
        try:
            endings.save(flight, SAVED, RawReply.of(await job.result()))
        except JobFailed as error:
            # Unless the server said that it failed, it may yet be found, which costs nothing.
            rules = self._api.provider.jobs
            status = field(error.document, rules.status_field)
            has_ended = status is not None and not active_job(error.document, rules)
            reason = error.args[0].removesuffix(" See the error's `document`.")
            if not (has_ended or known or self._a_job_ended):
                flight.all.stop(f"{reason} Check --poll and --status-field.")
            job_id = None if has_ended else job.id
            flight.all.save([Result(call, UNKNOWN, RawReply.of(error.document), reason, job_id)])
            self._a_job_ended |= has_ended
        else:
            self._a_job_ended = True

    async def _submit(self, flight: Flight) -> Job | None:
        call = flight.group.calls[0]
        try:
            job = await self._api.submit(
                call.url,
                poll=self._poll,
                data=Body(call.body or b""),
                background=self._background,
                in_flight=flight.in_flight,
            )
        except JobFailed as error:
            status = error.status or 0
            if status < 300:
                id_field = self._api.provider.jobs.id_field
                flight.all.stop(f"a reply has no {id_field!r}. Check --path and --id-field.")
            state = UNKNOWN if status < 300 or may_have_run(status) else REFUSED
            endings.answered(flight, RawReply.of(error.document, status), state, "")
        except endings.FAILURES as error:
            endings.failed(flight, error)
        except BaseException:
            endings.abandoned(flight)
            raise
        else:
            flight.all.results.note_job(call, job.id, RawReply.of(job.document))
            return job
        return None
