"""Killing a training job again and again."""

import os
import random
import signal
import time

import safetensors.numpy
from support import classifier, finish, start_python

import numflow as nf

SAVE_EVERY = 40


def train(folder, last_step):
    job = classifier(widths=(8, 96, 96, 3))
    saver = nf.hooks.CheckpointSaver(folder, nf.hooks.StepHookTrigger(SAVE_EVERY), keep=2)
    with nf.MonitoredSession(job.graph, [saver, nf.hooks.StopAtStep(last_step)], threads=1) as s:
        s.loop(job.train, SAVE_EVERY)  # So that no kill comes before the first checkpoint.
        print("training", flush=True)
        s.loop(job.train)


def steps_in(folder):
    return sorted(int(file.stem.split("-")[1]) for file in folder.glob("checkpoint-*.safetensors"))


def check_survives(folder, kills):
    """Every other kill is aimed at a save. Returns how many are known to have hit one."""
    chance, broken, during_saves = random.Random(0), folder / "broken", 0
    for kill in range(kills):
        process = start_python(f"import kills; kills.train({str(broken)!r}, 10**9)")
        try:
            assert process.stdout.readline() == "training\n", process.stderr.read()
            time.sleep(chance.uniform(0, 0.1))
            deadline = time.monotonic() + 30
            while kill % 2 == 0 and time.monotonic() < deadline:
                process.send_signal(signal.SIGSTOP)
                os.waitpid(process.pid, os.WUNTRACED)
                if any(broken.glob(".*.part")):
                    break
                process.send_signal(signal.SIGCONT)
                time.sleep(0.001)
        finally:
            process.kill()
            process.communicate()
        during_saves += any(broken.glob(".*.part"))
    last_step = steps_in(broken)[-1] + 57
    finish(start_python(f"import kills; kills.train({str(broken)!r}, {last_step})"))
    train(folder / "unbroken", last_step)
    name = f"checkpoint-{last_step:08}.safetensors"
    files = [safetensors.numpy.load_file(run / name) for run in (broken, folder / "unbroken")]
    resumed, unbroken = ({key: x.tobytes() for key, x in file.items()} for file in files)
    assert resumed == unbroken
    assert len(list(broken.iterdir())) == 2
    return during_saves
