"""What follows a run that has failed: who is to blame, and which requests run again."""

from inferd.errors import BadRequestError, DroppedError, NoRoomError, ProcessError, RunStoppedError, TooLargeError
from inferd.ipc.child import ChildEndedError
from inferd.repository.faults import blame
from inferd.repository.plan import ServedPlan
from inferd.repository.version import Version
from inferd.scheduling.backlog import Backlog
from inferd.scheduling.batches import Batch
from inferd.scheduling.device.routing import DeviceRouter
from inferd.scheduling.worker import Replica

DAMAGED = "the model's file in the cache was written to"


class Recovery:
    """Tells a version of its faults, and gives requests a second run. What becomes of the version is its own choice."""

    def __init__(self, backlog: Backlog, devices: DeviceRouter) -> None:
        self._backlog = backlog
        self._devices = devices
        #: This counts the requests that ran again after a worker's or a device's fault.
        self.retries = 0

    def finds_damage(self, version: Version) -> bool:
        """Reports a plan file that has been written to, and returns whether there was one."""
        if version.plan.is_damaged:
            version.note_damage()
            return True
        if version.device_plan and version.device_plan.is_damaged:
            self._devices.report_fault(version, version.device_plan, ProcessError(DAMAGED))
            return True
        return False

    def after_failed_load(self, version: Version, plan: ServedPlan, error: ProcessError) -> None:
        """Follows a failure to load a serving plan into one more worker."""
        if version.can_do_without(plan):
            self._devices.report_fault(version, plan, error)
        else:
            blame(version, plan, error)

    def after_failure(self, replica: Replica, batch: Batch, error: Exception) -> None:
        plan, worker = replica
        version = batch[0].version
        has_died = isinstance(error, ChildEndedError)
        if isinstance(error, NoRoomError):
            self._wait_for_memory(batch)
        elif isinstance(error, ChildEndedError) and error.lacked_memory:
            self._retry_alone(batch, DroppedError("memory", str(error)), has_died)
        elif has_died and worker.control.is_outside_model:
            what = "was at work on the request's text or sound" if batch[0].request.task else "decoded the picture"
            self._retry_alone(batch, ProcessError(f"{error} while it {what}"), has_died)
        elif isinstance(error, BadRequestError | TooLargeError | RunStoppedError):
            self._retry_alone(batch, error)
        elif version.can_do_without(plan):
            # No request fails for a device's fault. One of a sequence then learns that its state is gone.
            self._devices.report_fault(version, plan, error)
            self.retries += sum(map(self._backlog.run_again, reversed(batch)))
        else:
            is_damaged = plan.is_damaged
            # A version that cannot leave its device is set aside if that keeps failing.
            is_plans_fault = has_died or is_damaged or plan.description.needs_device
            if isinstance(error, ProcessError) and is_plans_fault:
                blame(version, plan, error, batch[0].has_survived_crash)
            self._retry_alone(batch, error, has_died, is_damaged)

    def _wait_for_memory(self, batch: Batch) -> None:
        """The run has changed no state, so a request of a sequence may run again too."""
        for queued in reversed(batch):
            queued.batchable = None
            self._backlog.run_again(queued)

    def _retry_alone(self, batch: Batch, error: Exception, has_died: bool = False, is_damaged: bool = False) -> None:
        """Each request runs again by itself if the fault may not be its own, so that it gets only its own error."""
        may_be_blameless = has_died or is_damaged or len(batch) > 1
        for queued in reversed(batch):
            if not may_be_blameless or queued.has_survived_crash or queued.needs_state:
                queued.fail(error)
            elif self._backlog.run_again(queued):
                queued.batchable = None
                if has_died:
                    queued.has_survived_crash = True
                    self.retries += 1
