"""A study's results as tables, for the terminal and the report alike."""

from dataclasses import dataclass
from typing import Any

from optimist import console
from optimist.study.results import EQUAL_COST, EQUAL_STEPS, NO_DIFFERENCE

Results = dict[str, Any]


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


def tables(results: Results) -> list[Table]:
    same_cost = all(
        arm[EQUAL_COST] == arm[EQUAL_STEPS] for arm in results["arms"].values() if arm[EQUAL_STEPS]["seeds"]
    )
    found = [_verdicts(results, EQUAL_STEPS, "At equal steps" + " and equal gradient evaluations" * same_cost)]
    if not same_cost:
        found.append(_verdicts(results, EQUAL_COST, "At equal gradient evaluations"))
    if results["matches"]:
        found.append(_matches(results))
    return [*found, _tuning(results)]


def candidates(results: Results) -> list[dict[str, Any]]:
    """Each arm at equal steps, and again where equal gradient evaluations gave it another length."""
    arms = results["arms"].values()
    return [arm[EQUAL_STEPS] for arm in arms] + [arm[EQUAL_COST] for arm in arms if arm[EQUAL_COST] != arm[EQUAL_STEPS]]


def as_text(results: Results) -> str:
    blocks = [results["title"]]
    for table in tables(results):
        widths = [max(map(len, column)) for column in zip(table.header, *table.rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (table.header, *table.rows)]
        blocks.append("\n".join(filter(None, [table.title, *(f"  {line}" for line in lines), table.note])))
    return console.printable("\n\n".join(blocks))


def _verdicts(results: Results, view: str, title: str) -> Table:
    def facts(name: str) -> list[str]:
        arm = results["arms"][name][view]
        loss = "" if arm["mean"] is None else f"{arm['mean']:.4f} ± {arm['deviation']:.4f}"
        seconds = "" if arm["seconds"] is None else f"{arm['seconds']:,.1f}"
        return [name, f"{arm['steps']:,}", f"{arm['grad_evals']:,}", seconds, loss]

    baseline = results["baseline"]
    rows = [[*facts(baseline), "", "", "baseline" if results["arms"][baseline][view]["mean"] else "baseline, diverged"]]
    for row in (row for row in results["comparisons"] if row["view"] == view):
        verdict = row["verdict"]
        if verdict == NO_DIFFERENCE:
            verdict += f" (could detect {row['detectable']:.4f})"
        difference = "" if row["mean"] is None else f"{row['mean']:+.4f} [{row['low']:+.4f}, {row['high']:+.4f}]"
        verdict += ", exploratory" * (not row["primary"])
        bests = [results["arms"][name][view]["best"] for name in (row["arm"], row["reference"])]
        verdict += ", but tuning ended at the grid's edge" * any(best and best["at_an_edge"] for best in bests)
        rows.append([*facts(row["arm"]), row["reference"], difference, verdict])
    header = ["arm", "steps", "grad evals", "seconds", "loss ± sd", "against", "difference [95%]", "verdict"]
    note = (
        f"Final loss on held-out data, over {len(results['seeds'])} fresh seeds, paired. The intervals are corrected "
        f"for {console.plural(results['primary_comparisons'], 'primary comparison')}"
        + ("." if all(row["primary"] for row in results["comparisons"]) else "; exploratory ones are not corrected.")
    )
    return Table(title, header, rows, note)


def _tuning(results: Results) -> Table:
    rows = []
    for candidate in candidates(results):
        best, trials = candidate["best"], candidate["trials"]
        rates = [trial["rate"] for trial in trials]
        failures = [trial["diverged"] for trial in trials if trial["diverged"]]
        remarks = [f"{len(failures)} diverged"] * bool(failures)
        if best is None:
            remarks = [f"all diverged: {failures[-1]}"]
        else:
            remarks += [f"{key} {value}" for key, value in best["settings"].items()]
            remarks += ["the best rate is at the grid's edge: raise tune.max_trials"] * best["at_an_edge"]
            remarks += ["some listed values were not tried: raise tune.max_trials"] * candidate["untried_values"]
        found = ["", ""] if best is None else [f"{best['rate']:.3g}", f"{best['loss']:.4f}"]
        rows.append([candidate["label"], f"{min(rates):.3g} to {max(rates):.3g}", *found, "; ".join(remarks)])
    note = (
        f"{results['trials_per_arm']} trials an arm, on one seed and the validation data. These losses are no verdict."
    )
    return Table("Tuning", ["arm", "rates tried", "best rate", "loss", "remarks"], rows, note)


def _matches(results: Results) -> Table:
    full = results["arms"][results["baseline"]][EQUAL_STEPS]["tokens"]
    rows = []
    for name, match in results["matches"].items():
        if match is None:
            rows.append([name, f"more than {results['arms'][name][EQUAL_STEPS]['tokens']:,}", "", ""])
        else:
            bracket = f"{match['too_few'] or 0:,} to {match['enough']:,}"
            rows.append([name, f"{match['tokens']:,}", f"{match['tokens'] / full:.0%}", bracket])
    note = "From the mean losses of complete shorter schedules at the tuned settings, interpolated between two of them."
    return Table(
        "Tokens to reach the baseline's final loss", ["arm", "tokens", "of the baseline's", "between"], rows, note
    )
