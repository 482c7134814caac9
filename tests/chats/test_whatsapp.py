import random
from datetime import datetime, timedelta

import pytest

from tests.reading import preview

ARABIC = str.maketrans("0123456789", "٠١٢٣٤٥٦٧٨٩")
# The layout, and its words for before and after noon.
REGIONS = {
    "us": ("{m}/{d}/{yy}, {h}:{clock}\u202f{half}", "AM", "PM"),
    "britain": ("{d:02}/{m:02}/{y}, {H:02}:{clock}", "", ""),
    "india": ("{d:02}/{m:02}/{yy}, {h}:{clock}\u2009{half}", "am", "pm"),
    "canada": ("{y}-{m:02}-{d:02}, {h}:{clock} {half}", "a.m.", "p.m."),
    "mexico": ("{d}/{m}/{y}, {h}:{clock}\u202f{half}", "a.\u00a0m.", "p.\u00a0m."),
    "brazil": ("{d:02}/{m:02}/{y} {h}:{clock} {half}", "da manhã", "da tarde"),
    "germany": ("{d:02}.{m:02}.{yy}, {h}:{clock} {half}", "vorm.", "nachm."),
    "netherlands": ("{d:02}-{m:02}-{y} {H:02}:{clock}", "", ""),
    "finland": ("{d}.{m}.{y} klo {H}.{dotted}", "", ""),
    "bulgaria": ("{d}.{m:02}.{yy} г., {H}:{clock} ч.", "", ""),
    "korea": ("{y}. {m}. {d}. {half} {h}:{clock}", "오전", "오후"),
    "china": ("{y}/{m}/{d} {half}{h}:{clock}", "上午", "下午"),
    "thailand": ("{d}/{m}/{buddhist} {H:02}:{clock}", "", ""),
    "vietnam": ("{H:02}:{clock}, {d}/{m}/{y}", "", ""),
    "egypt": ("\u200f{d}\u200f/{m}\u200f/{y}، {h}:{clock} {half}", "ص", "م"),
}
NAMES = ["Ann", "Dr. Bo (work)", "Cy - flat 2", "Юля 🌻", "+44 7700 900481", "~\u202fDee", "[E]"]
LINES = [
    "ok",
    "a: b",
    "<3",
    "<sigh>",
    "9:30 - lunch",
    "a\u2028b\x85c\x0cd",
    "می\u200cروم 🤦\u200d♂️",
    "see x.com (new)",
]
LINES += ["[1/3, 9:10] Bo: pasted", "it said This message was deleted", "17/04/2025 is fine"]


def header(region, ios, time):
    layout, *halves = REGIONS[region]
    clock = f"{time:%M:%S}" if ios else f"{time:%M}"
    stamp = layout.format(
        d=time.day,
        m=time.month,
        y=time.year,
        yy=time.year % 100,
        buddhist=time.year + 543,
        H=time.hour,
        h=time.hour % 12 or 12,
        half=halves[time.hour >= 12],
        clock=clock,
        dotted=clock.replace(":", "."),
    )
    stamp = stamp.translate(ARABIC) if region == "egypt" else stamp
    return f"[{stamp}] " if ios else f"{stamp} - "


def read(folder, *texts):
    for number, text in enumerate(texts):
        (folder / f"{number}.txt").write_bytes(text.encode())
    return preview(folder)


@pytest.mark.parametrize("ios", [False, True])
@pytest.mark.parametrize("region", REGIONS)
def test_chats_round_trip_in_every_layout(tmp_path, facts, region, ios):
    rng = random.Random(f"{region} {ios}")
    start = datetime(2024, 11, rng.randint(13, 28), 0, 5)
    times = [start + timedelta(days=2 * n, minutes=65 * n) for n in range(20)]  # From midnight to evening.
    bodies = [rng.choice(["\n", "\n\n"]).join(rng.choices(LINES, k=rng.randint(1, 3))) for _ in times]
    chat = [(rng.choice(NAMES), body) for body in bodies]
    entries = [
        f"{header(region, ios, time)}{name}: {body}" for time, (name, body) in zip(times, chat, strict=True)
    ]
    media = "\u200e{}Ann: \u200eimage omitted" if ios else "{}Ann: <Media omitted>"
    text = ("\r\n" if ios else "\n").join([media.format(header(region, ios, times[0])), *entries])
    saved_by_an_editor = "\ufeff" + text.replace("\r", "").replace("\n", "\r\n")
    for content in (saved_by_an_editor, text):
        found = read(tmp_path, content)
        assert (found.texts, found.unsaid) == (chat, {"without text, such as media": 1})
    assert ((span := facts(tmp_path)).first, span.last) == (times[0].isoformat(), times[-1].isoformat())


@pytest.mark.parametrize(
    ("dates", "last", "guessed"),
    [
        (["1/2/24", "13/2/24"], datetime(2024, 2, 13), False),
        (["1/2/24", "1/13/24"], datetime(2024, 1, 13), False),
        (["2/11/24", "3/2/24"], datetime(2024, 3, 2), True),
        (["24/04/17", "24/04/18"], datetime(2024, 4, 18), True),
        (["2022-03-04", "2022-13-04", "2022-03-05"], datetime(2022, 5, 3), False),
        (["2022-03-04", "2022-04-04"], datetime(2022, 4, 4), False),
        (["21.04.03", "21.17.03", "21.02.04"], datetime(2021, 4, 2), False),
        (["1404/2/30", "1404/2/31"], datetime(2025, 5, 21), False),
    ],
)
def test_the_whole_file_decides_the_date_order(tmp_path, facts, dates, last, guessed):
    export = read(tmp_path, "".join(f"{date}, 00:00 - Ann: hi\n" for date in dates))
    assert export.said == ["hi"] * len(dates)
    assert (facts(tmp_path).last, "more than one order" in export.told) == (last.isoformat(), guessed)


@pytest.mark.parametrize("order", ["{d}.{m}.{y}", "{m}/{d}/{y}", "{y}-{m}-{d}", "{y}.{d}.{m}"])
@pytest.mark.parametrize("year", ["21", "2021"])
def test_no_order_of_a_date_glues_messages(tmp_path, order, year):
    dates = [order.format(d=day, m="03", y=year) for day in ("04", "17", "31")]
    assert read(tmp_path, "".join(f"[{date} 19:05:00] Ann: hi\r\n" for date in dates)).said == ["hi"] * 3


def test_lines_that_are_taken_for_pasted_are_announced(tmp_path):
    found = read(tmp_path, "17/04/2025, 21:05 - Ann: see\n[16.04.25, 08:00:00] Cy: this")
    assert found.said == ["see\n[16.04.25, 08:00:00] Cy: this"] and "read as pasted text" in found.told


@pytest.mark.parametrize(
    ("body", "kept"),
    [
        ("<Pominięto multimedia>", None),
        ("<メディアなし>\ncaption", "caption"),
        ("IMG-20250417-WA0001.jpg (załączony plik)\nlook", "look"),
        ("plan.pdf (file attached)\nplan.pdf", None),
        ("Ce message a été supprimé", None),
        ("да <Сообщение изменено>", "да"),
        ("POLL:\nPub?\nOPTION: yes (2 votes)\nOPTION: no (0 votes)\n", None),
        ("location: https://maps.google.com/?q=51.5,-0.12", None),
        ("hi @\u2068Bo\u2069", "hi @Bo"),
        ("", None),
        ("< attached: 00000017-PHOTO-2019-05-14.jpg >", None),
        ("Schau <Anhang: 00000017-PHOTO-2019-05-14.jpg>", "Schau"),
        ("photo.jpg <attached>", None),
        ("2019-05-14-PHOTO-00000017.jpg <załączony>", None),
        ("Plan.pdf • 3 pages <\u200eattached>", None),
        ("photo.jpg <attached>\nlook", "look"),
        ("Plan.pdf <attached: 00000012-Plan.pdf>", None),
        ("photo.jpg <sigh>", "photo.jpg <sigh>"),
        ("see plan.pdf (attached)", "see plan.pdf (attached)"),
        ("image omitted", None),
        ("my <note: this.one>", "my <note: this.one>"),
        ("Messages and calls are end-to-end encrypted. Only people in this chat can read them.", None),
        ("Nachrichten und Anrufe sind Ende-zu-Ende-verschlüsselt. Nicht einmal WhatsApp liest sie.", None),
        ("Messages are end-to-end encrypted, right?", "Messages are end-to-end encrypted, right?"),
    ],
)
def test_android_bodies(tmp_path, body, kept):
    export = read(tmp_path, f"17/04/2025, 21:05 - Ann: {body}\n17/04/2025, 21:06 - Bo: end")
    assert export.said == [*filter(None, [kept]), "end"]
    assert sum(export.dropped.values()) == (kept is None)


@pytest.mark.parametrize(
    ("mark", "body", "kept"),
    [
        ("\u200e", "Schau \u200eBild weggelassen", "Schau"),
        ("\u200e", "Plan.pdf • \u200e3 Seiten \u200e<Anhang: 00000012-Plan.pdf>", None),
        ("", "\u200eNieodebrane połączenie", None),
        ("", "photo.jpg <attached>", None),
        ("", "This message was deleted.", None),
        ("", "tak \u200e<Ta wiadomość została edytowana>", "tak"),
        ("", "see:\n[16/04/2025, 08:00:00] Cy: pasted", "see:\n[16/04/2025, 08:00:00] Cy: pasted"),
    ],
)
def test_ios_bodies_in_any_language(tmp_path, mark, body, kept):
    export = read(tmp_path, f"{mark}[17/04/2025, 21:05:00] Ann: {body}\r\n[17/04/2025, 21:06:00] Bo: end\r\n")
    assert export.said == [*filter(None, [kept]), "end"]


def transcript(*rows):
    return "".join(f"17/04/2025, 21:{minute:02} - {line}\n" for minute, line in rows)


def test_a_groups_notices_are_known_without_their_marks(tmp_path):
    text = transcript((1, "Club: Ann created group “Club”"), (2, "Club: Ann added Bo"), (3, "Bo: Ann left"))
    assert read(tmp_path, text).said == ["Ann left"]


def test_overlapping_exports_count_once_and_repeats_stay(tmp_path, facts):
    rows = [(1, "Ann: a"), (2, "Bo: ha"), (2, "Bo: ha"), (3, "Ann: b"), (4, "Bo: c")]
    export = read(tmp_path, transcript(*rows[1:]), transcript(*rows[:4]))
    assert export.said == ["a", "ha", "ha", "b", "c"]
    assert facts(tmp_path).chats == 1
    assert export.unsaid == {"also in another export": 3}


def test_one_greeting_sent_to_two_chats_does_not_join_them(tmp_path, facts):
    export = read(
        tmp_path, transcript((1, "Bo: a"), (2, "Ann: hi")), transcript((2, "Ann: hi"), (3, "Cy: b"))
    )
    assert export.said == ["a", "hi", "hi", "b"]
    assert facts(tmp_path).chats == 2


def test_mixed_line_ends_and_trailing_spaces_change_nothing(tmp_path):
    ios = "[17/04/2025, 21:05:00] Ann: a\n[17/04/2025, 21:06:00] Bo: b\r\n[17/04/2025, 21:07:00] Ann: c\n"
    android = "18/04/2025, 21:05 - Cy: IMG-20250418-WA0001.jpg (file attached) \nd \n"
    assert read(tmp_path, ios, android).said == ["a", "b", "c", "d"]
