"""Words advice in the settings that the trainer at hand has, and leaves out those that would change nothing."""

import re

from grpo_guard.detect.setting_names import has_whole_config, vocabulary_of
from grpo_guard.records import Setup

# A setting in braces, and the value that a clause gives it, if any: {loss_type}="dr_grpo", or {temperature} to 1.0.
_SETTING = re.compile(r"""\{(?P<name>\w+)\}(?P<assignment>(?:=| to (?=["'\dTF]))["']?(?P<value>[\w.-]*\w)["']?)?""")
# What a clause asks of one setting, at its start or after a lead-in such as "if they do,".
_CHANGE = re.compile(
    rf"(?:^|(?<=[,:] )|(?<=otherwise ))(?P<verb>raise|lower|set|use|try|turn(?: on| off)?) {_SETTING.pattern}"
)
_RUN_LENGTHS = ("max_steps", "num_train_epochs")
_LOSSES_WITHOUT_CLIPPING = ("sapo", "vespo")


def setting_name(setup: Setup, name: str) -> str | None:
    """What this trainer calls the setting that TRL calls `name`. None if it has none, or that has no effect here."""
    if not _has_effect(setup, name):
        return None
    if name in _RUN_LENGTHS and has_whole_config(setup):  # whichever of the two is in force
        return "max_steps" if _whole_number(setup, "max_steps") > 0 else "num_train_epochs"
    return vocabulary_of(setup).names.get(name)


def either(setup: Setup, *options: str) -> str:
    """The options that this trainer offers, as one sentence. It is empty if there are none.

    An option that asks for what is already so is left out, and one that moves a setting that is off turns it on.

    Args:
        setup: The run's.
        options: Clauses in the imperative, with each setting under TRL's name in braces: "lower {learning_rate}".
    """
    offered = []
    for option in options:
        clause = _from_where_it_stands(setup, option)
        if clause:
            clause = _in_trainers_words(setup, clause)
        if clause and clause not in offered:
            offered.append(clause)
    if not offered:
        return ""
    sentence = offered[-1]
    if len(offered) > 1:
        sentence = f"{', '.join(offered[:-1])}, or {sentence}"
    return f"{sentence[0].upper()}{sentence[1:]}."


def _from_where_it_stands(setup: Setup, option: str) -> str | None:
    """The option, given the present value of the setting that it changes. None if there is nothing to change."""
    change = _CHANGE.search(option)
    if change is None:
        return option
    verb, name, value = change["verb"], change["name"], change["value"]
    present = setup.settings.get(name)

    kl_switch = vocabulary_of(setup).kl_switch
    if name == "beta" and (kl_switch or present == 0):
        if verb == "lower":
            return None
        if kl_switch:
            return option.replace(change[0], f"set {kl_switch}=True")
        if verb == "raise":
            return option.replace(change[0], "set {beta} above 0")
    if verb == "lower" and name == "max_grad_norm" and name in setup.settings and not present:
        return option.replace(change[0], "set {max_grad_norm} to 1.0")
    if verb == "lower" and _is_at_its_lowest(setup, name):
        return None

    if value is not None:
        is_so_already = name in setup.settings and value in (str(present), str(present).removesuffix(".0"))
    elif verb == "turn off" or option.startswith(" off", change.end()):
        is_so_already = present is False
    else:
        is_so_already = present is True
    return None if is_so_already else option


def _in_trainers_words(setup: Setup, clause: str) -> str | None:
    """None if the clause names a setting that this trainer does not offer."""
    choices = vocabulary_of(setup).choices
    for setting in _SETTING.finditer(clause):
        name, value, assignment = setting["name"], setting["value"], setting["assignment"] or ""
        if (name, value) in choices:
            words = choices[name, value]
        else:
            own_name = setting_name(setup, name)
            if own_name is None:
                return None
            if " " in own_name:
                assignment = assignment.replace("=", " to ")
            words = own_name + assignment
            if re.search(rf"\ba \w+ {re.escape(setting[0])}", clause):  # "a lower" takes the place of "the"
                words = words.removeprefix("the ")
        clause = clause.replace(setting[0], words, 1)
    return clause


def _has_effect(setup: Setup, name: str) -> bool:
    settings = setup.settings
    if name.startswith("vllm_") and settings.get("use_vllm") is False:
        return False
    match name:
        case "epsilon_high":
            # By default TRL makes one update from each round, and then nothing is ever clipped.
            is_reused = _reuses_rounds(setup)
            clips = vocabulary_of(setup).splits_rounds if is_reused is None else is_reused
            return clips and settings.get("loss_type") not in _LOSSES_WITHOUT_CLIPPING
        case "entropy_coef":  # only the newest TRL has it, and only its settings show that it is off
            return settings.get(name) == 0 and not settings.get("use_adaptive_entropy")
        case "vllm_importance_sampling_mode":
            return settings.get("vllm_importance_sampling_correction") is not False
        case "vllm_gpu_memory_utilization":
            return settings.get("vllm_mode") != "server"
        case "reward_weights":
            functions = settings.get("reward_functions")
            return not isinstance(functions, list) or len(functions) != 1
    return True


def _reuses_rounds(setup: Setup) -> bool | None:
    """Whether the policy trains on rollouts after it has moved on from the one that made them. None if unknown."""
    accumulation = _whole_number(setup, "gradient_accumulation_steps")
    batches_a_round = _whole_number(setup, "steps_per_generation") * _whole_number(setup, "num_iterations")
    if accumulation and batches_a_round:
        return accumulation % batches_a_round != 0
    if _whole_number(setup, "num_iterations") > 1:
        return True
    return setup.settings.get("clips_updates")


def _is_at_its_lowest(setup: Setup, name: str) -> bool:
    value = _whole_number(setup, name)
    if name == "steps_per_generation" and value:
        return value <= max(_whole_number(setup, "gradient_accumulation_steps"), 1)
    if name in ("num_iterations", "steps_per_generation") and not value:
        return _reuses_rounds(setup) is False
    if name == "num_generations":
        return value == 2
    return name in ("num_iterations", "per_device_train_batch_size") and value == 1


def _whole_number(setup: Setup, name: str) -> int:
    """0 for a setting that is unknown, or that a foreign log gives as something else."""
    value = setup.settings.get(name)
    return value if isinstance(value, int) else 0
