"""Studies' results, and the names of their cached runs."""

import copy
from typing import Any

# The name of a cached run covers the code in optim/. While that trains as it did in fc39351 and 212bcfb, the name has
# the hash that they used. After a refactoring that scripts/compare_with_release.py finds equal, update the key.
RELEASED_OPTIM_HASHES = {"4cdede63e724214fdb41b9d1": "7dd1e0900da65eed66e27186"}


def upgrade_results(results: dict[str, Any]) -> dict[str, Any]:
    """The content of a results.json, with the keys that a release did not store."""
    results = {"longest_match": 1, "confirm_path": None, **copy.deepcopy(results)}
    arms = results.get("arms", {})
    for candidate in (candidate for views in arms.values() for candidate in views.values()):
        for seed in candidate["seeds"]:
            even = _even_costs(candidate | {"seconds": seed["seconds"]}, seed["curve"])
            seed["costs"] = {name: [cost for _, cost in curve] for name, curve in even.items()} | seed.get("costs", {})
    if arms and "differences" not in results:
        results["differences"] = _differences({name: views["equal_steps"]["config"] for name, views in arms.items()})
    return results


def upgrade_run_result(result: dict[str, Any]) -> dict[str, Any]:
    """The content of a run's result.json, likewise."""
    return result | {"curves": _even_costs(result, result["curves"].get("val_loss", [])) | result["curves"]}


def _even_costs(totals: dict[str, Any], validations: list[Any]) -> dict[str, list[tuple[int, float]]]:
    """Each cost up to each validation, as if all steps had cost the same."""
    return {
        name: [(step, totals[name] * step / max(1, totals["steps"])) for step, _ in validations]
        for name in ("tokens", "grad_evals", "seconds")
    }


def _differences(configs: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """Apart from the learning rate, which is tuned."""
    by_setting: dict[str, dict[str, dict[str, Any]]] = {}
    for arm, config in configs.items():
        for setting, value in _options(config).items():
            row = {"setting": setting, "value": value, "origin": "not recorded", "arms": []}
            by_setting.setdefault(setting, {}).setdefault(repr(value), row)["arms"].append(arm)
    del by_setting["optim.learning_rate"], by_setting["optim.min_lr"]
    return [row for rows in by_setting.values() if len(rows) > 1 for row in rows.values()]


def _options(config: dict[str, Any]) -> dict[str, Any]:
    options = {}
    for name, value in config.items():
        if isinstance(value, dict) and name != "model_config":
            options.update({f"{name}.{key}": item for key, item in value.items()})
        else:
            options[name] = value
    return options
