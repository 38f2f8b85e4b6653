import inspect
import re

from grpo_guard import GRPOStabilityCallback, guard
from tests.support import ROOT, rows

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), ROOT / "reports/sample/report.md"]


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def test_every_link_in_the_docs_leads_somewhere():
    for path in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text(encoding="utf-8")):
            assert (path.parent / target).exists(), f"{path.name}: {target}"
            if anchor:
                headings = re.findall(
                    r"^#+ (.*)", (path.parent / target if target else path).read_text(encoding="utf-8"), re.M
                )
                assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], (
                    f"{path.name}: {anchor}"
                )


def test_every_keyword_is_documented():
    for function, name in ((guard, "settings.md"), (GRPOStabilityCallback, "classes.md")):
        for keyword in list(inspect.signature(function).parameters)[1:]:
            assert f"`{keyword}`" in page(name)


def test_the_example_of_the_three_classes_runs(make_trainer, tmp_path):
    trainer = make_trainer(max_steps=2)
    exec(re.search(r"```python\n(.*?)```", page("classes.md"), re.S)[1], {"trainer": trainer})
    trainer.train()
    assert len(rows(tmp_path / "outputs/monitoring/training_stability.jsonl")) == 2
    assert (tmp_path / "outputs/audit/batch_0001.json").exists()
