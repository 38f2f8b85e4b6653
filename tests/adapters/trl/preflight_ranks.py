"""Two ranks train with and without a preflight, and each writes what it saw."""

import json
import sys
from pathlib import Path

from grpo_guard import preflight
from grpo_guard.demo.tiny import build_trainer
from grpo_guard.store.files import strict
from tests.adapters.trl.support import same, weights

trained = []
for is_reviewed in (False, True):
    # With 12 rollouts a rank, one group of 8 spans both.
    trainer = build_trainer(Path(sys.argv[1]), Path("out"), max_steps=2, per_device_train_batch_size=12)
    result = preflight(trainer, groups=6, quiet=True) if is_reviewed else None
    trainer.train()
    trained.append(weights(trainer.model))
seen = {"result": strict(result), "is_identical": same(*trained)}
Path(f"rank-{trainer.accelerator.process_index}.json").write_text(json.dumps(seen))
