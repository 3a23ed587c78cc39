"""Helper threads that have no core of their own."""

import os

import pytest
from support import run_python


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it crowds them by affinity")
def test_a_crowded_helper_rests_and_changes_no_result_and_then_sleeps():
    run_python("""
        import os, time, numflow as nf, support
        from numflow.backends.cpu.run.meetings import Mailbox
        job = support.classifier(rows=700, batch=256, widths=(200, 96, 3))
        with nf.Session(job.graph, threads=2) as session:
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # The helper inherits it.
            mailbox, deadline = session._engine.device.team.mailboxes[1], time.monotonic() + 120
            while not mailbox[Mailbox.REST]:
                assert time.monotonic() < deadline
                session.loop(job.train, 50)
            session.loop(job.train, 50)
            steps, crowded = session.get("global_step"), support.state_of(session)
            while not mailbox[Mailbox.ASLEEP]:
                assert time.monotonic() < deadline
                time.sleep(0.01)
        with nf.Session(job.graph, threads=1) as session:
            session.loop(job.train, steps)
            support.assert_identical(support.state_of(session), crowded)
    """)
