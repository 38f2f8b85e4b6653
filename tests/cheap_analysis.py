"""Apart from `support`, which would load numpy before conftest has limited its threads."""


def analyse_cheaply(patch):
    """Guarded runs analyse on a thread, and draw no plot."""
    patch.setattr("grpo_guard.run.analysis.link._FAILED_STARTS", 0)
    patch.setattr("grpo_guard.report.plot.trends_png", lambda summary: b"")
