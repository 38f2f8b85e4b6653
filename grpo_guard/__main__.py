from grpo_guard.cli import app

app(prog_name="grpo-guard")
