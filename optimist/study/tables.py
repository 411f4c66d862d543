"""A study's results as tables, for both the terminal and the HTML report."""

from dataclasses import dataclass
from typing import Any

from optimist.study.results import EQUAL_COST, EQUAL_STEPS, NO_DIFFERENCE
from optimist.utils import console

Results = dict[str, Any]


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


def build_tables(results: Results) -> list[Table]:
    if "sizes" in results:
        return main_tables(results)
    options = [differences_table(results["differences"], "With each arm's best trial.")]
    return [*main_tables(results), _tuning_table(results), *(options if len(results["arms"]) > 1 else [])]


def main_tables(results: Results) -> list[Table]:
    """Those for a paper."""
    if "sizes" in results:
        has_several_arms = any(len(size["best"]) > 1 for size in results["sizes"].values())
        return [*([_sizes_table(results)] if has_several_arms else []), _rates_table(results)]
    confirmed = [arm for arm in results["arms"].values() if arm[EQUAL_STEPS]["seeds"]]
    titles = {EQUAL_STEPS: "At equal steps", EQUAL_COST: "At equal gradient evaluations"}
    if all(arm[EQUAL_COST] == arm[EQUAL_STEPS] for arm in confirmed):
        titles = {EQUAL_STEPS: "At equal steps and equal gradient evaluations"}
    tables = [_verdict_table(results, view, title) for view, title in titles.items()]
    if results["matches"]:
        tables.append(_match_table(results))
    return tables


def candidates(results: Results) -> list[dict[str, Any]]:
    """Each arm at equal steps, and again where equal gradient evaluations gave it a different run length."""
    arms = results["arms"].values()
    return [arm[EQUAL_STEPS] for arm in arms] + [arm[EQUAL_COST] for arm in arms if arm[EQUAL_COST] != arm[EQUAL_STEPS]]


def seed_curve(seed: dict[str, Any]) -> dict[str, list[float]]:
    """The step, each cost so far and the loss, at each validation."""
    return {"step": [step for step, _ in seed["curve"]], **seed["costs"], "loss": [loss for _, loss in seed["curve"]]}


def time_share(results: Results, name: str) -> float | None:
    """Of the baseline's time, for the matched tokens at the speed that the arm had on the fresh seeds."""
    arm, baseline = (results["arms"][each][EQUAL_STEPS] for each in (name, results["baseline"]))
    if not (arm["seconds"] and baseline["seconds"]):
        return None
    return results["matches"][name]["tokens"] / arm["tokens"] * arm["seconds"] / baseline["seconds"]


def format_tables(results: Results) -> str:
    return "\n\n".join([console.printable(results["title"]), *map(format_table, build_tables(results))])


def format_table(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(table.header, *table.rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (table.header, *table.rows)]
    return console.printable("\n".join(filter(None, [table.title, *(f"  {line}" for line in lines), table.note])))


def differences_table(differences: list[dict[str, Any]], when: str) -> Table:
    rows = []
    previous = None
    for row in differences:
        if row["value"] is None:
            value = "unset"
        elif isinstance(row["value"], float):
            value = f"{row['value']:g}"
        else:
            value = str(row["value"])
        rows.append(
            ["" if row["setting"] == previous else row["setting"], value, row["origin"], ", ".join(row["arms"])]
        )
        previous = row["setting"]
    note = f"{when} All other settings are the same for every arm."
    return Table("Options that differ between arms", ["option", "value", "from", "arms"], rows, note)


def _sizes_table(results: Results) -> Table:
    rows = []
    for name, size in results["sizes"].items():
        cells = [name, f"{size['parameters']:,}", f"{size['tokens']:,}"]
        for arm, match in size["matches"].items():
            rows.append(
                [*cells, arm, _multiplier(match, size["tokens"]) if match else f"below 1/{results['longest_match']}"]
            )
        if not size["matches"]:
            rows.append([*cells, "", "none: runs diverged or failed"])
    note = (
        f"The tokens of {results['baseline']} over those that an arm needs to reach its loss. Each size is tuned anew."
    )
    return Table(
        "Token multipliers by size", ["size", "parameters", "tokens", "arm", "token multiplier [95%]"], rows, note
    )


def _rates_table(results: Results) -> Table:
    rows = []
    for name, size in results["sizes"].items():
        for arm, best in size["best"].items():
            cells = ["", "", "all diverged or failed"]
            if best:
                cells = [
                    f"{best['rate']:.3g}",
                    f"{best['loss']:.4f}",
                    "at the grid's edge" if best["at_an_edge"] else "",
                ]
            rows.append([name, f"{size['parameters']:,}", arm, *cells])
    header = ["size", "parameters", "arm", "learning rate", "loss", "notes"]
    return Table("The best learning rate by size", header, rows, "On one seed and validation data.")


def _multiplier(match: dict[str, Any], full: int) -> str:
    interval = (
        f" [{match['multiplier_low']:.2f}, {match['multiplier_high']:.2f}]" if match.get("multiplier_low") else ""
    )
    return f"{full / match['tokens']:.2f}{interval}"


def _verdict_table(results: Results, view: str, title: str) -> Table:
    def cells(name: str) -> list[str]:
        arm = results["arms"][name][view]
        loss = "" if arm["mean"] is None else f"{arm['mean']:.4f} ± {arm['deviation']:.4f}"
        seconds = "" if arm["seconds"] is None else f"{arm['seconds']:,.1f}"
        return [name, f"{arm['steps']:,}", f"{arm['grad_evals']:,}", seconds, loss]

    baseline = results["baseline"]
    rows = [[*cells(baseline), "", "", "baseline" if results["arms"][baseline][view]["mean"] else "baseline, diverged"]]
    for row in results["comparisons"]:
        if row["view"] != view:
            continue
        verdict = row["verdict"]
        if verdict == NO_DIFFERENCE:
            verdict += f" (could detect {row['detectable']:.4f})"
        difference = "" if row["mean"] is None else f"{row['mean']:+.4f} [{row['low']:+.4f}, {row['high']:+.4f}]"
        if not row["primary"]:
            verdict += ", exploratory"
        bests = [results["arms"][name][view]["best"] for name in (row["arm"], row["reference"])]
        if any(best and best["at_an_edge"] for best in bests):
            verdict += ", but tuning ended at the grid's edge"
        rows.append([*cells(row["arm"]), row["reference"], difference, verdict])
    header = ["arm", "steps", "grad evals", "seconds", "loss ± sd", "reference", "difference [95%]", "verdict"]
    note = f"Final loss on held-out data, paired over {len(results['seeds'])} fresh seeds."
    if results["confirm_path"]:
        note += f" They trained on {results['confirm_path']}, which tuning never saw."
    if results["comparisons"]:
        note += (
            f" The intervals are corrected for {console.plural(results['primary_comparisons'], 'primary comparison')}."
        )
    if not all(row["primary"] for row in results["comparisons"]):
        note += " Exploratory ones are not corrected."
    return Table(title, header, rows, note)


def _tuning_table(results: Results) -> Table:
    rows = []
    for candidate in candidates(results):
        best = candidate["best"]
        lrs = [trial["rate"] for trial in candidate["trials"]]
        cells = ["", ""] if best is None else [f"{best['rate']:.3g}", f"{best['loss']:.4f}"]
        rows.append([candidate["label"], f"{min(lrs):.3g} to {max(lrs):.3g}", *cells, _tuning_notes(candidate)])
    trials = console.plural(results["trials_per_arm"], "trial")
    note = f"{trials} per arm, on one seed and validation data. Do not rank arms by these."
    return Table("Tuning", ["arm", "learning rates", "best", "loss", "notes"], rows, note)


def _tuning_notes(candidate: dict[str, Any]) -> str:
    failures = [trial["diverged"] for trial in candidate["trials"] if trial["diverged"]]
    errors = [trial["diverged"] for trial in candidate["trials"] if trial.get("failed")]
    if candidate["best"] is None:
        return f"all failed: {errors[-1]}" if errors else f"all diverged: {failures[-1]}"
    notes = [f"{len(failures) - len(errors)} diverged"] if len(failures) > len(errors) else []
    if errors:
        notes.append(f"{len(errors)} failed: {errors[-1]}")
    notes += [f"{key} {value}" for key, value in candidate["best"]["settings"].items()]
    if candidate["best"]["at_an_edge"]:
        notes.append("the best learning rate is at the grid's edge: raise tune.max_trials")
    if candidate["untried_values"]:
        notes.append("some listed values were not tried: raise tune.max_trials")
    return "; ".join(notes)


def _match_table(results: Results) -> Table:
    full = results["arms"][results["baseline"]][EQUAL_STEPS]["tokens"]
    rows = []
    longest = results["longest_match"]
    for name, match in results["matches"].items():
        if match is None:
            rows.append([name, f"more than {longest * results['arms'][name][EQUAL_STEPS]['tokens']:,}", *[""] * 4])
        else:
            bracket = f"{match['too_few'] or 0:,} to {match['enough']:,}"
            time = time_share(results, name)
            shares = [f"{match['tokens'] / full:.0%}", "" if time is None else f"{time:.0%}"]
            rows.append([name, f"{match['tokens']:,}", *shares, bracket, _multiplier(match, full)])
    note = "Interpolated between the mean losses of two complete schedules with the tuned options."
    header = ["arm", "tokens", "of the baseline's", "of its time", "between", "token multiplier [95%]"]
    return Table("Tokens to reach the baseline's final loss", header, rows, note)
