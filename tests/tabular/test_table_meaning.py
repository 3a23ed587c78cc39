"""What `numflow train` makes of a table's totals, labels, groups and personal identifiers."""

import json

import numpy as np
import pyarrow as pa
import pytest
from tables import assert_same, changed, npz, parquet, plants, read, text_of, write

from numflow.cli import arguments
from numflow.errors import NumflowError

LONG = ["4321000000000000001", "4321000000000000002", "4321000000000005000"]


@pytest.fixture
def load(tmp_path):
    return lambda content, *flags, **target: read(write(tmp_path / "t", content), *flags, **target)


def said(examples):
    return "\n".join(examples.notes)


def sales(rows=60):
    random = np.random.default_rng(0)
    units, change = random.integers(1, 50, rows).tolist(), random.normal(0, 9, rows).round(2)
    towns = ["Oslo", "Lima", "All"]
    body = [[towns[i % 3], n, change[i], round(n * 2.5 + i / 7, 2)] for i, n in enumerate(units)]
    return [["town", "units", "change", "amount"], *body]


def total(rows, label=""):
    return [label, *(round(sum(row[i] for row in rows), 2) for i in (1, 2, 3))]


SALES = sales()
HEAD, *BODY = SALES
SUMMED = {
    "labelled": [*SALES, total(BODY, "Total")],
    "labelled as a category is": [*SALES, total(BODY, "All")],
    "in another language": [*SALES, total(BODY, "Gesamt")],
    "with no label": [*SALES, total(BODY)],
    "above a note": [*SALES, total(BODY), [], ["Source: CRM", "", "", ""]],
    "only a note": [*SALES, ["", "Source: CRM", "", ""]],
    "of the target alone": [*SALES, ["", "", "", total(BODY)[3]]],
    "rounded": [*SALES, ["", *map(round, total(BODY)[1:])]],
    "with its label among numbers": [*SALES, ["", "Total", *total(BODY)[2:]]],
    "at the top": [HEAD, total(BODY), *BODY],
    "with subtotals": [
        *(HEAD, *BODY[:25], total(BODY[:25], "East total")),
        *(*BODY[25:], total(BODY[25:], "West total"), total(BODY, "Grand total")),
    ],
    "with subtotals that have no label": [
        *(HEAD, *BODY[:25], total(BODY[:25]), *BODY[25:], total(BODY[25:]), total(BODY))
    ],
    "with the subtotal of one row": [
        *(HEAD, BODY[0], total(BODY[:1], "East total"), *BODY[1:], total(BODY[1:], "West total"))
    ],
    "with a total that includes the first": [*SALES, total(BODY), total([*BODY, total(BODY)])],
}


@pytest.mark.parametrize("name", SUMMED)
def test_a_row_of_sums_is_left_out_and_stated(load, name):
    examples = load(SUMMED[name], target="amount")
    assert_same(examples, load(SALES, target="amount"))
    assert "Left out row" in said(examples)


def test_a_large_last_row_and_a_sum_by_chance_are_kept(load):
    assert "Read 61 rows" in said(load([*SALES, ["Oslo", 9000, 1.5, 22000.5]], target="amount"))
    signs = [["town", "kind"], *([f"t{i % 5}", (-1) ** i] for i in range(41)), ["t1", 1]]
    assert "Read 42 rows" in said(load(signs))


@pytest.mark.parametrize("cells", [(-1, 0, 1), (0, 1), (1, 2, 3), (0, 0, 0, 5)])
def test_small_numbers_are_not_taken_for_subtotals(load, rng, cells):
    for rows in 20, 30, 50, 200:
        table = [["x", "kind"], *([x, "ab"[i % 2]] for i, x in enumerate(rng.choice(cells, rows)))]
        assert "Left out" not in said(load(table))


def labelled(labels):
    return [["x", "kind"], *([i * i, labels[i % len(labels)]] for i in range(60))]


@pytest.mark.parametrize(
    ("labels", "flags", "classes"),
    [
        ("a A b B", [], "A B a b"),
        ("AA Aa aa", [], "AA Aa aa"),
        ("AaBb aaBb aabb", [], "AaBb aaBb aabb"),
        ("type_a type_A", [], "type_A type_a"),
        ("yes Yes YES no No NO", [], "no yes"),
        ("y Y n N", [], "n y"),
        ("McDonald MCDONALD Smith", [], "McDonald Smith"),
        ("EU NA SA", [], "EU NA SA"),
        ("EMEA APAC NA", [], "APAC EMEA NA"),
        ("K Na Cl", [], "Cl K Na"),
        ("! ? ;", [], "! ; ?"),
        ("EU NA SA", ["--missing", "NA"], "EU SA"),
        ("YES NO NA", [], "NO YES"),
        ("M F NA", [], "F M"),
        ("yes no NA unknown", ["--missing", "unknown"], "no yes"),
        ("yes no NA unknown", ["--missing", "", "--missing", "unknown"], "NA no yes"),
        (" ".join(LONG), [], " ".join(LONG)),
        (" ".join(f"{x}000" for x in LONG), [], " ".join(f"{x}000" for x in LONG)),
    ],
)
def test_labels_merge_only_where_they_mean_the_same(load, labels, flags, classes):
    found = load(labelled(labels.split()), *flags).preprocessing.target.classes
    assert sorted(found) == classes.split()


@pytest.mark.parametrize("values", [["a", "A", "b", "B"], ["EU", "NA", "SA", ""], LONG])
def test_categories_are_told_apart_as_labels_are(load, values):
    table = [["c", "kind"], *([values[i % len(values)], i % 5 > 1] for i in range(60))]
    assert len(np.unique(load(table).training["categories"])) == len(values)


def test_long_integers_of_a_typed_file_keep_their_digits(load):
    long = np.array(LONG * 20, "int64")
    columns = load(parquet(account=long, kind=long)).preprocessing
    assert columns.target.classes == [*columns.categories[0].ids] == LONG


def test_whole_numbers_are_regressed_if_they_behave_as_a_quantity(load, rng):
    def classes(x, y, *flags, name="y"):
        table = [["a", "b", name], *([*row, n] for row, n in zip(x.round(3), y, strict=True))]
        return len(load(table, *flags, target=name).preprocessing.target.classes)

    noise, even = rng.normal(size=(400, 2)), np.arange(400) % 16
    assert classes(noise + even[:, None], even) == 0
    assert classes(noise + np.abs(even - 7.5)[:, None], even) == 0
    assert classes(noise, rng.poisson(5, 400).clip(0, 15)) == 0
    assert classes(noise, even % 4, name="n_visits") == 0
    assert classes(noise + rng.normal(0, 9, (16, 2))[even], even) == 16
    assert classes(noise + even[:, None], even, name="label") == 16
    assert classes(noise, np.arange(400) % 26, name="class") == 26
    with pytest.raises(NumflowError, match=r"--task classification or --task regression"):
        classes(noise, even)
    images = load(npz(x=rng.random((400, 3, 3)), y=even), target="y")
    assert len(images.preprocessing.target.classes) == 16
    assert classes(noise, even, "--task", "regression") == 0
    assert classes(noise, even, "--categorical", "y") == 16


def visits(name="patient_id", spell=str, answer=lambda draw: "ab"[int(draw > 0)]):
    """40 patients with 8 rows each. `number` tells the test whose row it is."""
    draws = np.random.default_rng(0).normal(size=40)
    rows = [[spell(i % 40), i % 40 + 0.5, answer(draws[i % 40])] for i in range(320)]
    return [[name, "number", "kind"], *rows]


def shared_patients(examples):
    return np.intersect1d(examples.training["numbers"][:, 0], examples.held_out["numbers"][:, 0])


@pytest.mark.parametrize(
    ("table", "flags"),
    [
        (visits(), []),
        (visits(), ["--ignore", "patient_id"]),
        (visits("Subject"), []),
        (visits("ref", "P{:04}".format), []),
        (visits("contact", "p{}@example.org".format), []),
        (visits(answer=float), []),
        (visits("pet", "Fido {}".format), []),
        (visits("town", "town{}".format, float), ["--group", "town"]),
    ],
)
def test_an_identifier_that_decides_the_target_is_held_out_whole(load, table, flags):
    examples = load(table, *flags)
    assert not len(shared_patients(examples))
    assert len(examples.held_out["target"]) == 64
    assert not examples.preprocessing.categories
    assert f"Held out whole groups of {table[0][0]!r}" in said(examples)


def test_other_categories_are_split_by_row(load, rng):
    unrelated = changed(visits(), "kind", lambda _: rng.choice(["a", "b"]))
    for table, *flags in (
        [unrelated],
        [visits("town", "town{}".format, float)],
        [visits(), "--categorical", "patient_id"],
    ):
        examples = load(table, *flags)
        assert len(shared_patients(examples)) > 20
        assert len(examples.preprocessing.categories) == 1


def by_group(name, values, answers):
    pairs = [*zip(values, answers, strict=True)] * (400 // len(values))
    return [[name, "x", "kind"], *([key, i / 7, y] for i, (key, y) in enumerate(pairs))]


@pytest.mark.parametrize("is_class", [True, False])
@pytest.mark.parametrize("spell", [str, "w{}w".format])
def test_an_identifier_of_an_unfamiliar_name_is_held_out_whole(load, rng, spell, is_class):
    answers = rng.choice(["a", "b"], 50) if is_class else rng.normal(size=50)
    examples = load(by_group("Proband", [*map(spell, range(50))], answers))
    assert "Held out whole groups of 'Proband', 10 of 50" in said(examples)
    assert len(examples.preprocessing.numbers) == 1 + (spell is str)  # It may be a measurement.


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("store_id", range(10)),
        ("device", [f"{x}phone" for x in "abcdefghij"]),
        ("risk", [f"{x}{i}" for x in "ABC" for i in range(5)]),
        ("city", [f"w{i}w" for i in range(40)]),
        ("day", range(31)),
    ],
)
def test_a_category_that_predicts_the_target_is_learnt(load, rng, name, values):
    text = said(load(by_group(name, values, rng.normal(size=len(values)))))
    assert "groups" not in text
    assert "left out" not in text


def test_a_measurement_that_decides_the_target_is_split_by_row(load):
    for answers in np.arange(50) / 3, ["a"] * 20 + ["b"] * 20 + ["a"] * 10:
        assert "groups" not in said(load(by_group("dose", range(50), answers)))


def test_a_word_that_was_named_as_missing_gets_no_advice(load):
    table = [["x", "kind"], *([i / 2, ["yes", "no", "unknown"][i % 3]] for i in range(30))]
    assert "first row 4 ('unknown').\n" in said(load(table, "--missing", "unknown"))


def test_groups_that_leave_nothing_to_hold_out_are_refused(load):
    with pytest.raises(NumflowError, match="too few groups"):
        load(visits("town", lambda _: "Oslo"), "--group", "town")


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("who", "ann{}@example.org".format),
        ("who", "Ann <ann{}@example.org>".format),
        ("who", "+4915112345{:03}".format),
        ("who", "(555) 010-{:04}".format),
        ("who", "078-05-{:04}".format),
        ("who", "192.0.2.{}".format),
        ("who", "DE8937040044053201{:04}".format),
        ("who", ["4111111111111111", "5555555555554444", "4012888888881881"].__getitem__),
        ("phone", "555010{:04}".format),
        ("Last name", ["Olsen", "Quispe", "Tanaka"].__getitem__),
    ],
)
def test_personal_identifiers_are_not_stored_unless_named(load, name, spell):
    table = [[name, "x", "kind"], *([spell(i % 3), i / 2, "ab"[i % 2]] for i in range(60))]
    examples = load(table)
    assert f"{name!r}: left out: personal" in said(examples)
    assert [x.name for x in examples.preprocessing.numbers] == ["x"]
    assert not examples.preprocessing.categories
    assert len(load(table, "--categorical", name).preprocessing.categories[0].ids) == 3


def test_addresses_among_other_categories_are_not_stored(load):
    table = changed(plants(), "town", "ann@example.org", range(2, 12))
    examples = load(table)
    assert "ann@" not in json.dumps(examples.preprocessing.to_json())
    assert len(examples.preprocessing.categories[0].ids) == 3


@pytest.mark.parametrize("flags", ["--target x --target y", "--target x --group a --group b"])
def test_a_flag_that_names_one_column_is_not_repeated(capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        arguments.parse(["train", "t.csv", "--out", "run", *flags.split()])
    assert "only once" in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["--numeric zip --categorical ZIP", "--ignore kind"])
def test_flags_that_disagree_about_a_column_are_refused(load, flags):
    with pytest.raises(NumflowError, match="both"):
        load(plants(), *flags.split())


@pytest.mark.parametrize(
    "odd", [['"Weird Al" Yankovic', '"Heroes"'], ['"open', 'shut"'], ['"open', "other"]]
)
def test_a_tab_separated_file_need_not_quote(load, odd):
    rows = [f"{odd[i % 2]}\t{i / 2}\n" for i in range(40)]
    assert load("".join(["kind\tx\n", *rows])).preprocessing.target.classes == sorted(odd)


def test_a_tab_separated_file_may_quote(load):
    labels = ['"Weird Al" Yankovic', "a\tb", "c\nd"]
    content = text_of(labelled(labels), delimiter="\t")
    assert load(content).preprocessing.target.classes == labels


def test_durations_are_seconds_and_times_have_no_unit(load):
    seconds, kind = np.arange(40) * 1.5, ["a", "b"] * 20
    waits, clock = (seconds * 1000).astype("m8[ms]"), pa.array([0, 60_000] * 20, pa.time32("ms"))
    expected = load(parquet(wait=seconds, at=["00:00:00", "00:01:00"] * 20, kind=kind))
    for unit in "us", "ns":
        typed = parquet(wait=waits.astype(f"m8[{unit}]"), at=clock.cast(pa.time64(unit)), kind=kind)
        assert load(typed).preprocessing == expected.preprocessing
    assert load(npz(wait=waits, kind=kind)).preprocessing.numbers == expected.preprocessing.numbers


@pytest.mark.parametrize("target", ["y_train", "y", None])
def test_the_training_part_of_a_keras_file_is_trained_on(load, rng, target):
    x, y = rng.normal(size=(2, 30, 3)), np.arange(30) % 2
    examples = load(npz(x_train=x[0], y_train=y, x_test=x[1], y_test=y), target=target)
    assert_same(examples, load(npz(x=x[0], y=y), target="y"))


def test_a_name_that_only_ends_like_a_part_is_a_column(load):
    x = np.arange(30) / 2
    columns = load(npz(blood_test=x, p_val=x, kind=np.arange(30) % 2)).preprocessing.numbers
    assert [column.name for column in columns] == ["blood_test", "p_val"]


@pytest.mark.parametrize("form", ["%m/%d/%Y", "%b %d, %Y", "%m/%d/%Y %I:%M:%S %p"])
def test_the_advised_date_format_fits_the_whole_column(load, form):
    table = changed(plants(), "day", "2024-03-01", [2])
    spelled = changed(table, "day", lambda x: np.datetime64(x).item().strftime(form))
    with pytest.raises(NumflowError, match=f"pass --date-format '{form}',"):
        load(spelled)
    assert_same(load(spelled, "--date-format", form), load(table))


@pytest.mark.parametrize(
    ("name", "change", "rows", "advice"),
    [
        ("day", lambda x: f"0{x[-1]}/03/2024".replace("00", "01"), None, "'%d/%m/%Y' or .*'%m/%d"),
        ("day", "2024-02-31", [9], "2024-01-31; correct it"),
        ("Size (cm)", lambda x: f"${x}", None, "number; remove the unit"),
    ],
)
def test_no_advice_would_misread_a_column(load, name, change, rows, advice):
    with pytest.raises(NumflowError, match=advice):
        load(changed(plants(), name, change, rows))


def test_bytes_in_an_array_take_the_encoding_that_the_error_asks_for(load):
    content = npz(x=np.arange(30) / 2, kind=np.array(["é".encode("cp1252"), b"o"] * 15))
    with pytest.raises(NumflowError, match="--encoding cp1252"):
        load(content)
    assert load(content, "--encoding", "cp1252").preprocessing.target.classes == ["o", "é"]
