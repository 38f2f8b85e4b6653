"""A loop that is quick to guard, and the analysis process behind it."""

import time

import psutil

from tests.release.loop import SimulatedLoop


def analysis_process(parent=None, seconds=30):
    """The one that is running, once there is one."""

    def find():
        for child in psutil.Process(parent).children():
            try:
                if "analysis.process" in " ".join(child.cmdline()):
                    return child
            except psutil.Error:
                continue

    return eventually(find, seconds)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def catch_up(run):
    assert run._supervisor.main_rank.recorder.bookmark({"train": 0, "eval": 0})


class WordyLoop(SimulatedLoop):
    """Eight rollouts a step, of as many characters as one likes."""

    def write(self, run, until, characters=50, prompt="question"):
        while self.step < until and not self.stopped:
            texts = [[f"{self.step + 1} {group} {n} ".ljust(characters, "x") for n in range(4)] for group in range(2)]
            run.rollouts([prompt, "another"], texts, [[0.0, 1.0, 0.5, self.step / 100]] * 2)
            self.step += 1
            run.end_step(kl=0.01)
