"""Decides whether a generated CUDA kernel runs some fused work, and which one.

It takes two steps, so that the kernels of a whole program are compiled side by side.
"""

import dataclasses

from jaxconv._core.program import ROW_SUM
from jaxconv._core.task import Task
from jaxconv._lowering import coverage, routing
from jaxconv._lowering.decision import Basis, Purpose, Route
from jaxconv._lowering.generated import code
from jaxconv._lowering.generated.work import Work
from jaxconv._lowering.trials import first_compile, winners
from jaxconv._lowering.trials.fused import APART, FusedSubject
from jaxconv._runtime.compiler import CompileError


class DeclinedError(Exception):
    """The work stays as it was written. Its message says why."""


class TooLargeError(DeclinedError):
    """A shorter program may fit."""


class Proposal:
    """Each step raises DeclinedError."""

    def __init__(self, subject: FusedSubject, platform: str, purpose: Purpose, wanted: str) -> None:
        """Picks the kernel, and starts to compile it. `wanted` is the user's algorithm."""
        backend, work = subject.backend, subject.work
        self._purpose = Purpose.inspect if winners.note() else purpose  # autotune measures itself
        if wanted == "fastest":
            if (
                isinstance(task := work.head, Task)
                and routing.route(task, platform, Purpose.inspect).algorithm == "fft"
            ):
                raise DeclinedError("an FFT runs its pass")
            wanted = "auto"
        self._platform, self._wanted = platform, wanted
        refused = coverage.platform_refusal(platform)
        if reason := refused.reason if refused else code.refusal(backend):
            raise DeclinedError(reason)
        if excess := work.excess(backend):
            raise TooLargeError(excess)
        self._subject = subject
        self._subject = dataclasses.replace(subject, kernel=self._kernel(work))
        self._code = work.code(backend, self._subject.kernel)
        self._code.start()

    def wait(self) -> None:
        try:
            if self._code.binary().spills:
                raise TooLargeError("its kernel would run out of registers")
        except CompileError as error:
            raise DeclinedError(f"its kernel did not compile: {error}") from error

    def route(self) -> Route:
        subject, wanted = self._subject, self._wanted
        if wanted not in ("auto", "native"):
            return Route(subject.backend, subject.kernel, Basis.asked, "it was asked for")

        def unmeasured(why: str) -> Route:
            return Route(
                subject.backend, subject.kernel if wanted == "native" else "xla", Basis.planned, why
            )

        try:
            found = routing.agreed(subject, None, self._purpose, unmeasured, wanted, True)
        except coverage.RefusedError as error:
            raise DeclinedError("its kernel gave a wrong result in its trial") from error
        if found.algorithm in ("xla", APART):
            raise DeclinedError(_without_gain(found))
        return found

    def _kernel(self, work: Work) -> str:
        """The winner of the plain pass's trial, if that can run a program."""
        subject, wanted = self._subject, self._wanted
        backend, names = subject.backend, [wanted]
        if wanted in ("auto", "native") or not isinstance(work.head, Task):
            stored = winners.stored(subject, None)
            if stored and stored.algorithm in ("xla", APART) and wanted == "auto":
                raise DeclinedError(_SLOWER)
            if not stored and wanted == "auto":
                self._check_a_trial_can_run()
            names = [stored.native or stored.algorithm] if stored else self._plain_winner(work)
            names.append("auto")
        if found := next(filter(None, (work.planned(backend, each) for each in names)), None):
            return found.full_name
        refusals = (e.refusal for e in work.candidates(backend) if e.is_named(names[-1]))
        error = TooLargeError if work.program.places_of(ROW_SUM) else DeclinedError
        raise error(next(refusals, f"{wanted!r} runs no program"))

    def _check_a_trial_can_run(self) -> None:
        """Only "native" takes a generated kernel that no trial has checked."""
        try:
            first_compile.check_possible(self._subject)
        except first_compile.CannotMeasureError as error:
            raise DeclinedError(f"it is not measured, since {error}") from error
        if self._purpose is Purpose.inspect:
            raise DeclinedError("it will be timed beside XLA when it is first compiled")

    def _plain_winner(self, work: Work) -> list[str]:
        if not isinstance(work.head, Task):
            return []
        task = work.head.plain(work.head.pass_).with_algorithm("native")
        try:
            found = routing.route(task, self._platform, self._purpose)
        except coverage.RefusedError as error:
            raise DeclinedError("every kernel of its pass gave a wrong result") from error
        return [found.algorithm.removesuffix(first_compile.BOXED)]


_SLOWER = "autotune measured it to be faster apart"


def _without_gain(found: Route) -> str:
    return _SLOWER if found.basis is Basis.measured else found.reason
