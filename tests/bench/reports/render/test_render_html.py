"""The page, in Chromium. Every load is also checked for errors and for requests."""

import pytest

TIMES = {"mean": 2, "whiten": 0.4, "top_p": 1}


@pytest.fixture
def busy_page(render, make):
    """A page with every section, and with names that have nowhere to break."""
    long = "a_very_long_name" * 12
    old, new = (make.timed(TIMES | {long: ms}, commit=c) for ms, c in [(1, "c1"), (2, long)])
    new["checks"] += [make.check(f"u{n}", status="skipped", reason=f"{long}{n}") for n in range(9)]
    new["checks"] += [make.check("x", f"candidate:{long}", status="fail", reason=long, repeat=long)]
    return render("html", old, new, baseline=old)


def ids(browser, section="measurements"):
    return browser.each(f"#{section} tbody tr", "e.dataset.id")


def cell(browser, row, title, expression="e.firstChild.textContent", within=".value"):
    selector = f'#measurements [data-id="{row}"] [data-label="{title}"] {within}'
    return browser.each(selector, expression)


def test_the_verdict_comes_first_then_what_was_never_checked(browser, busy_page):
    browser.open(busy_page)
    sections = ["verdict", "never-checked", "measurements", "trends", "errors", "checks"]
    assert browser.each("section", "e.id") == [*sections, "environment"]


def test_the_verdict_and_the_gaps_need_no_javascript(browser, busy_page):
    browser.open(busy_page, scripts=False)
    assert browser.each("section", "e.id") == ["verdict", "never-checked"]
    assert browser.each("h1") == ["Failed"]
    assert browser.each("#findings b") == ["check", "time"]
    assert "Nothing ran on a GPU." in browser.each("#gaps li")
    assert browser.each("#skips .badge") == ["1 skipped"] * 9


@pytest.mark.parametrize("width", [320, 375, 800, 1101])
def test_nothing_overflows_sideways(browser, busy_page, width):
    browser.open(busy_page, width=width)
    browser.each("details", "e.open = true")
    assert browser.each("html", "e.scrollWidth - e.clientWidth") == [0]


def test_it_follows_the_readers_colour_scheme(browser, busy_page):
    browser.open(busy_page, scheme="dark")
    assert browser.each("body", "getComputedStyle(e).backgroundColor") == ["rgb(17, 21, 26)"]


def test_rows_filter_by_words_contender_and_result(browser, render, make):
    browser.open(render("html", make.timed(TIMES), baseline=make.timed(TIMES | {"mean": 1})))
    browser.choose("#measurements [name=state]", "regressed")
    assert ids(browser) == ["mean/tuned"]
    browser.choose("#measurements [name=state]", "any result")
    browser.type("#measurements input", "FLOAT32 whit")
    assert ids(browser) == ["whiten/tuned", "whiten/original"]
    browser.choose("#measurements [name=contender]", "original")
    assert ids(browser) == ["whiten/original"]
    browser.type("#measurements input", "no such name")
    assert browser.each("#measurements output") == ["0 of 6 rows"]


def test_the_keyboard_sorts_by_value_with_blanks_last(browser, render, make):
    browser.open(render("html", make.timed(TIMES)))
    rising = ["mean/tuned", "top_p/tuned", "whiten/tuned"]  # 2, 4 and 10: not the order of text.
    unsorted = ids(browser)
    for first, order in [(rising, ["ascending"]), (rising[::-1], ["descending"]), (unsorted, [])]:
        browser.press_enter("#measurements th:nth-child(3) button")
        assert ids(browser)[: len(first)] == first
        assert browser.each("[aria-sort]", "e.ariaSort") == order


def test_a_phone_sorts_from_a_menu(browser, render, make):
    browser.open(render("html", make.timed(TIMES)), width=375)
    assert browser.each("#measurements .order", "e.checkVisibility()") == [True]
    browser.choose("#measurements .order", "Time ↑")
    assert ids(browser)[:3] == ["whiten/tuned", "top_p/tuned", "mean/tuned"]


def test_a_band_shows_the_spread_only_where_the_rounds_give_one(browser, render, make):
    report = make.timed({"steady": 1, "noisy": 1, "once": 1})
    report["measurements"][1]["seconds"] = [ms / 1000 for ms in (0.6, 0.8, 1, 1.2, 1.5)]
    report["measurements"][2]["seconds"] = [0.001]
    browser.open(render("html", report))
    for title in ("Speed-up", "Time ÷ floor"):
        steady, noisy, once = (
            cell(browser, f"{name}/tuned", title, "parseFloat(e.style.width)", ".spread")
            for name in ("steady", "noisy", "once")
        )
        assert noisy[0] > 5 * steady[0] > 0
        assert once == []
    assert cell(browser, "steady/tuned", "Speed-up") == ["4\N{MULTIPLICATION SIGN}"]
    assert cell(browser, "steady/tuned", "Time ÷ floor") == ["2\N{MULTIPLICATION SIGN}"]
    assert cell(browser, "steady/tuned", "Peak memory") == ["4 KiB"]
    assert cell(browser, "steady/tuned", "Error") == ["1e-7"]


def test_a_wrong_contender_is_neither_ranked_nor_the_yardstick(browser, render, make):
    times = {"tuned": 1, "aten": 3, "original": 9, "candidate:x": 0.1}
    checks = [make.check(contender=name, status="fail") for name in ("original", "candidate:x")]
    measurements = [make.measurement(contender=name, ms=ms) for name, ms in times.items()]
    browser.open(render("html", make.report(checks, measurements)))
    assert cell(browser, "whiten/tuned", "Speed-up") == ["3\N{MULTIPLICATION SIGN}"]
    assert cell(browser, "whiten/tuned", "Speed-up", within="small") == ["±1% over aten"]
    assert cell(browser, "whiten/candidate:x", "Speed-up") == []


def test_a_trend_marks_its_step_and_shows_a_drift_that_made_none(browser, render, make):
    times = [{"drifts": 1.06**n, "steps": 1 + (n >= 2)} for n in range(5)]
    browser.open(render("html", *(make.timed(t, commit=f"c{n}") for n, t in enumerate(times))))
    assert ids(browser, "trends") == ["steps/tuned", "drifts/tuned"]
    assert browser.each("#trends .step code") == ["c2"]
    marks = browser.each("#trends tr:first-child circle", "e.dataset.state ?? ''")
    assert marks == ["", "", "regressed", "", ""]
    assert browser.each("#trends .value", "e.firstChild.textContent") == ["+100%", "+26%"]


def test_names_and_reasons_stay_text(browser, render, make):
    name = "</script></title><!--data--><script>hit=1</script><img src=x onerror=hit=1>\"'&lt;"
    raw, shown = name + "\u2028\x00\x1b\u202e", name + "\\u2028\\u0000\\u001b\\u202e"
    old, new = (make.timed({raw: ms}, commit=raw, **{raw: raw}) for ms in (1, 2))
    new["checks"] += [make.check(raw, raw, status="skipped", reason=raw)]
    new["checks"] += [make.check(status="fail", reason=raw, repeat=raw)]
    browser.open(render("html", old, new, baseline=old))
    assert browser.value("[typeof hit, document.images.length]") == ["undefined", 0]
    assert browser.each("script", "e.type") == ["application/json", "module"]
    for place in ("#findings pre", "#skips .reason", "#checks .reason", "option"):
        assert shown in browser.each(place)
    assert browser.each("#trends code") == [f"{shown} (report 2)"]
    assert browser.value("document.title").endswith(shown)


def test_the_page_may_run_no_script_but_its_own(browser, busy_page):
    browser.open(busy_page)
    script = "Object.assign(document.createElement('script'), {text: 'hit = 1'})"
    assert browser.value(f"document.body.append({script}), typeof hit") == "undefined"


def test_an_empty_report_cannot_be_judged(browser, render, make):
    browser.open(render("html", make.report(), make.report()))
    assert browser.each("h1") == ["Cannot judge"]
    assert browser.each("#gaps li") == ["No check of assay's own code ran at all."]


def test_missing_and_extreme_numbers_draw_no_nonsense(browser, render, make):
    rows = [
        make.measurement("a", floor_seconds=None, peak_bytes=0, dtype=None),
        make.measurement("b", seconds=[1e-12, 1e6] * 3, floor_seconds=0, peak_bytes=2**50),
    ]
    report = make.report([make.check("a", max_error=None), make.check("b", max_error=0)], rows)
    browser.open(render("html", report, report, baseline=report))
    [drawn] = browser.each("main", "e.innerHTML")
    assert [word for word in ("NaN", "Infinity", "undefined", "null") if word in drawn] == []


def test_ten_thousand_rows_are_all_searched_but_not_all_drawn(browser, render, make):
    browser.open(render("html", make.timed({f"u{n}": 1 + n / 1000 for n in range(5000)})))
    assert browser.value("document.querySelectorAll('*').length") < 5000
    drawn = len(ids(browser))
    browser.press_enter("#measurements .more")
    assert len(set(ids(browser))) == 2 * drawn
    browser.choose("#measurements .order", "Time ↓")
    assert ids(browser)[0] == "u4999/tuned"
    browser.type("#measurements input", "u4321")
    assert sorted(ids(browser)) == ["u4321/original", "u4321/tuned"]


def test_a_row_has_the_interval_of_its_finding(browser, render, make):
    browser.open(render("html", make.timed({"mean": 2}), baseline=make.timed({"mean": 1})))
    (change,) = cell(browser, "mean/tuned", "vs baseline")
    (interval,) = cell(browser, "mean/tuned", "vs baseline", within="small")
    assert f"time {change} ({interval})" in browser.each("#findings .reason")[0]


def test_a_part_that_is_left_out_leaves_no_word_behind(browser, busy_page):
    browser.open(busy_page)
    (text,) = browser.each("main", "e.innerText")
    assert not {"false", "null", "undefined", "NaN"} & set(text.split())
