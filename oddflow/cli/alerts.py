"""`oddflow test-alert`"""

from oddflow.cli.options import StateOption
from oddflow.cli.terminal import note
from oddflow.errors import OddflowError
from oddflow.service.monitor.outputs.options import OutputOptions


def test_alert(outputs: OutputOptions, state: StateOption = None) -> None:
    """Send one test alert to each output. Give it the service's settings."""
    from oddflow.service.monitor.outputs.delivery import receivers
    from oddflow.service.monitor.outputs.receiver import cause_of
    from oddflow.service.monitor.outputs.trial import trial_event
    from oddflow.service.state import DEFAULT_STATE, open_state

    file, remote = receivers(open_state(state or DEFAULT_STATE), outputs)
    event, failed = trial_event(outputs.console()), 0
    for receiver in (file, *remote):
        try:
            receiver.deliver(event)
        except (OddflowError, OSError) as error:
            note(f"{receiver.kind} {receiver.place}: failed: {cause_of(error)}")
            failed += 1
        else:
            note(f"{receiver.kind} {receiver.place}: sent")
    if failed:
        raise OddflowError(f"{failed} of {1 + len(remote)} outputs did not take the alert")
