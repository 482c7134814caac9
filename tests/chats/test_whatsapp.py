from datetime import datetime, timedelta
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.exports import dropped, read_exports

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
BODIES = st.lists(st.sampled_from(LINES), min_size=1, max_size=3).flatmap(
    lambda lines: st.sampled_from(["\n", "\n\n"]).map(lambda gap: gap.join(lines))
)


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


def read(folder, *texts, **keys):
    paths = [folder / f"{number}.txt" for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_bytes(text.encode())
    return read_exports(paths, **keys)


@pytest.mark.parametrize("ios", [False, True])
@pytest.mark.parametrize("region", REGIONS)
@settings(max_examples=4)
@given(
    chat=st.lists(st.tuples(st.sampled_from(NAMES), BODIES, st.integers(0, 50_000)), min_size=1, max_size=8),
    day=st.integers(13, 28),
    edited=st.booleans(),
)
def test_chats_round_trip_in_every_layout(tmp_path_factory, region, ios, chat, day, edited):
    start = datetime(2024, 11, day)
    times = [start + timedelta(minutes=m) for m in accumulate([0, *(pause for *_, pause in chat[1:])])]
    expected = [(name, body, time) for (name, body, _), time in zip(chat, times, strict=True)]
    media = "\u200e{}Ann: \u200eimage omitted" if ios else "{}Ann: <Media omitted>"
    entries = [header(region, ios, time) + f"{name}: {body}" for name, body, time in expected]
    text = ("\r\n" if ios else "\n").join([media.format(header(region, ios, start)), *entries])
    export = read(
        tmp_path_factory.getbasetemp(),
        "\ufeff" + text.replace("\r", "").replace("\n", "\r\n") if edited else text,
    )
    assert [(m.role, m.content, m.time) for m in export.messages] == expected
    assert dropped(export) == {"media without a caption": 1}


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
def test_the_whole_file_decides_the_date_order(tmp_path, dates, last, guessed):
    export = read(tmp_path, "".join(f"{date}, 00:00 - Ann: hi\n" for date in dates))
    assert (export.messages[-1].time, bool(export.tally.notices())) == (last, guessed)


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
    assert [m.content for m in export.messages] == [*filter(None, [kept]), "end"]
    assert export.tally.dropped.total() == (kept is None)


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
    assert [m.content for m in export.messages] == [*filter(None, [kept]), "end"]


def transcript(*rows):
    return "".join(f"17/04/2025, 21:{minute:02} - {line}\n" for minute, line in rows)


def test_a_groups_notices_are_known_without_their_marks(tmp_path):
    text = transcript((1, "Club: Ann created group “Club”"), (2, "Club: Ann added Bo"), (3, "Bo: Ann left"))
    assert [m.content for m in read(tmp_path, text).messages] == ["Ann left"]


def test_overlapping_exports_count_once_and_repeats_stay(tmp_path):
    rows = [(1, "Ann: a"), (2, "Bo: ha"), (2, "Bo: ha"), (3, "Ann: b"), (4, "Bo: c")]
    export = read(tmp_path, transcript(*rows[1:]), transcript(*rows[:4]))
    assert [m.content for m in export.messages] == ["a", "ha", "ha", "b", "c"]
    assert len({m.chat for m in export.messages}) == 1
    assert dropped(export) == {"also in another export": 3}


def test_one_greeting_sent_to_two_chats_does_not_join_them(tmp_path):
    export = read(
        tmp_path, transcript((1, "Bo: a"), (2, "Ann: hi")), transcript((2, "Ann: hi"), (3, "Cy: b"))
    )
    assert [m.content for m in export.messages] == ["a", "hi", "hi", "b"]
    assert len({m.chat for m in export.messages}) == 2


def test_mixed_line_ends_and_trailing_spaces_change_nothing(tmp_path):
    ios = "[17/04/2025, 21:05:00] Ann: a\n[17/04/2025, 21:06:00] Bo: b\r\n[17/04/2025, 21:07:00] Ann: c\n"
    android = "18/04/2025, 21:05 - Cy: IMG-20250418-WA0001.jpg (file attached) \nd \n"
    assert [m.content for m in read(tmp_path, ios, android).messages] == ["a", "b", "c", "d"]
