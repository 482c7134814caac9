import phonenumbers
import pytest
from phonenumbers import PhoneNumberFormat, PhoneNumberType

from lorakit.data.records import Message, Origin
from lorakit.privacy.scrub import Scrubber


def said(speaker, text):
    return Message(speaker, text, Origin("chat.txt", 1), "chat")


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
    assert Scrubber().scrub_text(text) == expected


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
    assert scrubber.counts == {"word": 5}


def test_people_stay_distinct_across_calls():
    scrubber = Scrubber(["Ann"])
    names = ["+1 202 555 0143", "+1 202 555 0144", "[phone] 1", "Ann Lee", "Bo"]
    first = scrubber.scrub_messages([said(name, "hi") for name in names])
    second = scrubber.scrub_messages([said("+1 202 555 0145", "hi"), said(names[0], "hi")])
    assert [m.speaker for m in first] == ["[phone] 2", "[phone] 3", "[phone] 1", "[private] Lee 1", "Bo"]
    assert [m.speaker for m in second] == ["[phone] 4", "[phone] 2"]


@pytest.mark.parametrize("listed", ["O'Brien", "O’Brien"])
def test_a_private_word_matches_with_either_apostrophe(listed):
    assert "Brien" not in Scrubber([listed]).scrub_text("ask O'Brien or O’Brien")
