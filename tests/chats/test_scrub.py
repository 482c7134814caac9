import phonenumbers
import pytest
from phonenumbers import PhoneNumberFormat, PhoneNumberType

from lorakit.chats.scrub import Scrubber
from lorakit.compat import _Scrubber1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("text me on 202-555-0143 if it rains", "text me on [phone] if it rains"),
        ("+1 (202) 555-0143.", "[phone]."),
        ("(202) 555-0143 or (2025550143)", "[phone] or ([phone])"),
        ("+44\u00a07700\u00a0900481, 07700 900481", "[phone], [phone]"),
        ("call 555-0143 or 555-1030", "call [phone] or [phone]"),
        ("202-555-0143/202-555-0144", "[phone]/[phone]"),
        ("+46 70 12.11.15, 020 2015 2016", "[phone], [phone]"),
        ("06.12.11.56.78 ou 06 12 34 56 78", "[phone] ou [phone]"),
        ("8 (4852) 12-11-56", "[phone]"),
        ("0176/12345678 or 0049 176 12345678", "[phone] or [phone]"),
        ("@447700900481 look", "@[phone] look"),
        ("电话13812345678谢谢", "电话[phone]谢谢"),
        ("٠٥٠١٢٣٤٥٦٧", "[phone]"),
        ("202-555-0143 202-555-0144", "[phone] [phone]"),
        ("202 555 0143 5pm", "[phone] 5pm"),
        ("12/03/2024 202 555 0143 $20", "12/03/2024 [phone] $20"),
        ("mail jo.o'neil+x@mail.example.co.uk.", "mail [email]."),
        ("2025550143@example.org", "[email]"),
        ("邮箱li@example.cn谢谢", "邮箱[email]谢谢"),
        ("4111 1111 1111 1111 12/27", "[card] 12/27"),
        ("4111111111111111, 3782 822463 10005, 5555-5555-5555-4444", "[card], [card], [card]"),
    ],
)
def test_private_values_are_replaced(text, expected):
    assert Scrubber().scrub_text(text) == _Scrubber1([]).scrub_text(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "on 12/03/2024, 2024-03-12, 12.03.24, 12. 3. 2024 or 20240312",
        "2024-03-12 14:30:15 and 2024-03-12T14:30",
        "12.03.2024-15.03.2024, 12.03.-15.03. or 12-15.03.2024",
        "9:30-10:45, 9.30 - 10.45, 0900-1700",
        "1999-2004, then 2019 2020 2021",
        "$1,234,567.89, £1500000, 1 250 500 €, 2345678 EUR, $1500-2000",
        "1.234.567 or 12 500 000 or 3000000 or 1234567.89",
        "12.50 13.75 14.20 on 12 03 2024",
        "pi is 3.14159265",
        "1 2 3 4 5 6 7 8",
        "meet @ann at 5@home, room 12345",
    ],
)
def test_dates_times_and_amounts_stay(text):
    assert Scrubber().scrub_text(text) == text


@pytest.mark.parametrize("style", [PhoneNumberFormat.NATIONAL, PhoneNumberFormat.INTERNATIONAL])
def test_mobile_numbers_of_every_region_are_replaced(style):
    missed = []
    for region in phonenumbers.SUPPORTED_REGIONS:
        number = phonenumbers.example_number_for_type(region, PhoneNumberType.MOBILE)
        written = phonenumbers.format_number(number, style) if number else ""
        if sum(map(str.isdigit, written)) >= 7 and Scrubber().scrub_text(f"on {written}!") != "on [phone]!":
            missed.append(written)
    assert missed == []


def test_listed_words_are_replaced_whole_and_in_any_case():
    scrubber = Scrubber(["Elm", "elm street", "Zoë", "C++", "北京", " "])
    text = "ELM\nStreet, helm, Elm's, elms, Zoe\u0308, c++, 去北京了"
    assert (
        scrubber.scrub_text(text) == "[private], helm, [private]'s, elms, [private], [private], 去[private]了"
    )
    assert scrubber.replaced.total() == 5


@pytest.mark.parametrize("listed", ["O'Brien", "O’Brien"])
def test_a_private_word_matches_with_either_apostrophe(listed):
    assert "Brien" not in Scrubber([listed]).scrub_text("ask O'Brien or O’Brien")


LOOKALIKES = [
    "ping 192.168.1.1 or 169.254.100.200/24",
    "Windows 10.0.19045.3803, Chrome 120.0.6099.109, Linux 5.15.133-1",
    "37.774929, -122.419416 and 35.689487,139.691706",
    "we won 21-15 21-18",
    "Guest6589765 and ann_1234567",
    "https://example.org/showthread.php?p=3285342 and example.org/posts/2025550143",
    "commit 1899e2c5ab19526706bbe7386171ff0f0 or 0x567812345678",
    "550e8400-e29b-41d4-a716-446655440000",
    "order number 2025550143, ticket 5550143, Closes: #1021357, PROJ-2345678",
    "CVE-2020-13777",
    "ISBN 0306406152, 978-0-306-40615-7 or 0-306-40615-2",
    "at 1710253815 or 20240312-1430",
    "Tue Dec 20 11:42:57 2016 -0800",
    "16738211KiB is not 4294967295 bytes",
    "What is 4829100 + 3917254?",
    "4829100 - 3917254 = 911846 and 2025550143 * 2",
    "git@github.com:owner/repo",
    "icon@2x.png",
    "pi@box.example.org:~$ ssh -p 22 ann@example.org",
    "scp a ann@example.org:/srv",
]


@pytest.mark.parametrize("text", LOOKALIKES)
def test_lookalikes_stay_from_version_2(text):
    assert Scrubber().scrub_text(text) == text
    assert _Scrubber1([]).scrub_text(text) != text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("tel:+447700900123 wa.me/447700900123", "tel:[phone] wa.me/[phone]"),
        ("https://example.org/send?phone=447700900123", "https://example.org/send?phone=[phone]"),
        ("https://example.org/ann/202-555-0143", "https://example.org/ann/[phone]"),
        ("call07700900123 Tel.0301234567 callme5550143", "call[phone] Tel.[phone] callme[phone]"),
        ("Ann2025550143, Bo07700900123", "Ann[phone], Bo[phone]"),
        ("202-555-1234 = Ann, what's 202-555-1235?", "[phone] = Ann, what's [phone]?"),
        ("for tickets 2025550143, guest: 2025550144", "for tickets [phone], guest: [phone]"),
        ("my #5550143", "my #[phone]"),
        ("order: 0800123456, to order 2025550143", "order: [phone], to order [phone]"),
        ("WhatsApp id 2025550143", "WhatsApp id [phone]"),
        ("555.0143, 347.1234567, 20.12.34.56", "[phone], [phone], [phone]"),
        ("Tel. 91.123.45.67", "Tel. [phone]"),
        ("meine Nummer ist 1761234567, 49 1761234567", "meine Nummer ist [phone], [phone]"),
        ("2025550143 + 2 others, 2025550143 x 12", "[phone] + 2 others, [phone] x 12"),
        ("14:30:15 +44 7700 900123", "14:30:15 [phone]"),
        ("100%5550143", "100%[phone]"),
        ("order 4111111111111111", "order [card]"),
        ("ann@example.com/2025550143", "[email]/[phone]"),
        ("ann@example.com:hunter2 git@ann.example.org", "[email]:hunter2 [email]"),
        ("https://example.org/?to=ann@example.com", "https://example.org/?to=[email]"),
    ],
)
def test_real_values_among_lookalikes_are_replaced(text, expected):
    assert Scrubber().scrub_text(text) == expected


@pytest.mark.parametrize(
    "at", ["%40", "%2540", "&#64;", "&#x40;", "&commat;", r"\u0040", "＠", " [at] ", "(AT)"]
)
def test_an_escaped_address_is_replaced(at):
    assert Scrubber().scrub_text(f"a &amp; ?to=ann{at}example.com&b") == "a &amp; ?to=[email]&b"


def test_escapes_hide_no_kind_of_value():
    scrubber = Scrubber(["Zoë"])
    text = "?q=hi%20Zo%C3%AB&n=%2B44%207700%20900123 ann (at) example (dot) com"
    assert scrubber.scrub_text(text) == "?q=hi%20[private]&n=[phone] [email]"
    assert scrubber.unmatched_words() == []


@pytest.mark.parametrize("listed", ["Elm Street", "Elm-Street"])
@pytest.mark.parametrize("gap", [" ", "-", "_", "", "%20", "+", ".", "&nbsp;"])
def test_a_phrase_is_replaced_however_it_is_joined(listed, gap):
    scrubber = Scrubber([listed, "Oak Lane"])
    assert scrubber.scrub_text(f"/Elm{gap}Street/ Elm. Street") == "/[private]/ Elm. Street"
    assert scrubber.unmatched_words() == [2]


@pytest.mark.parametrize(
    ("text", "released"),
    [
        ("Guest6589765 at 192.168.1.1", "Guest[phone] at [phone]"),
        ("-122.419416, 21-15 21-18", "-[phone], [phone]"),
        ("git@github.com:a/b icon@2x.png", "[email]:a/b [email]"),
        ("ann%40example.com Elm-Street elm  street", "ann%40example.com Elm-Street [private]"),
    ],
)
def test_version_1_gives_the_released_result(text, released):
    assert _Scrubber1(["Elm Street"]).scrub_text(text) == released


def test_a_value_is_found_in_a_long_text_with_the_cue_on_the_line_before():
    lines = [
        "order",
        "21255501",
        "x" * 2000,
        "call",
        "192.168.1.100",
        "ann%40example.com",
        "y" * 2000 + " 555-0143",
    ]
    scrubbed = ["order", "[phone]", "x" * 2000, "call", "[phone]", "[email]", "y" * 2000 + " [phone]"]
    assert Scrubber().scrub_text("\n".join(lines)) == "\n".join(scrubbed)
