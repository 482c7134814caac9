"""Tells what a person typed in WhatsApp from what the app wrote around it."""

import re

from lorakit.data.messengers.export import Drop

MARK = "\u200e"

_DELETED = {
    phrase.casefold()
    for phrases in (
        ("This message was deleted", "You deleted this message"),
        ("Diese Nachricht wurde gelöscht", "Du hast diese Nachricht gelöscht"),
        ("Se eliminó este mensaje", "Este mensaje fue eliminado", "Eliminaste este mensaje"),
        ("Ce message a été supprimé", "Vous avez supprimé ce message"),
        ("Questo messaggio è stato eliminato", "Hai eliminato questo messaggio"),
        ("Mensagem apagada", "Esta mensagem foi apagada", "Você apagou esta mensagem"),
        ("Dit bericht is verwijderd", "Je hebt dit bericht verwijderd"),
        ("Данное сообщение удалено", "Вы удалили данное сообщение"),
        ("Bu mesaj silindi", "Bu mesajı sildiniz"),
    )
    for phrase in phrases
}
_EDITED_PHRASES = (
    "This message was edited",
    "Diese Nachricht wurde bearbeitet",
    "Se editó este mensaje",
    "Ce message a été modifié",
    "Questo messaggio è stato modificato",
    "Mensagem editada",
    "Esta mensagem foi editada",
    "Dit bericht is bewerkt",
    "Сообщение изменено",
    "Bu mesaj düzenlendi",
)
_EDITED = re.compile(rf" ?(?:{MARK}?<(?:{'|'.join(_EDITED_PHRASES)})\.?>|(?<=.){MARK}<[^<>:\d]{{4,60}}>)\Z")
_CALLS = ("null", "Missed voice call", "Missed video call")
_MENTION = re.compile("@\u2068([^\u2069\n]{1,100})\u2069")
_LOCATION = re.compile(r"[^:\n]{1,30}: ?https://maps\.google\.com/\?q=-?[\d.]+,-?[\d.]+|live location shared")
# In any language: a title in capitals, and options in capitals that end with their votes.
_POLL = re.compile(rf"{MARK}?(\w+) ?:\n(?:.*\n)+?{MARK}?(\w+) ?: .*\([^()\d]*\d[^()]*\)\s*")
_EVENT = re.compile(r"EVENT: .+\n(?:.*\n)*?Event [A-Za-z ]+: ")

# A phrase, unlike <3, <sigh> and <a href="">. Chinese and Japanese phrases have no space.
_LEFT_OUT = re.compile(rf"{MARK}?<(?=[^>]*[ \u0e00-\uffff])[^<>\d=/\"]{{2,40}}>")
_ATTACHED = re.compile(rf"(?P<mark>{MARK}?)(?P<file>.+\.\w{{2,5}}) \((?P<label>[^()\d]{{2,40}})\)")
_APP_FILE_NAME = re.compile(r"[A-Z]{3}-\d{8}-WA\d+\.\w+")
_DOCUMENT = re.compile(r".+\.(?:pdf|docx?|xlsx?|pptx?|od[tsp]|txt|csv|json|rtf|zip|vcf|epub|apk|ics)", re.I)
_LABELS = (
    "file attached",
    "Datei angehängt",
    "archivo adjunto",
    "fichier joint",
    "file allegato",
    "arquivo anexado",
    "bestand bijgevoegd",
    "файл добавлен",
    "dosya ekli",
)
_IOS_MEDIA = re.compile(rf"{MARK}(?:<[^<>:]+: ?(?P<file>[^<>]+)>|[\w ]+ omitted)\Z")

# Old versions, editors and copying leave out the invisible mark of what the app wrote.
_UNMARKED_MEDIA = re.compile(
    r"<(?:[^<>:\n]{2,30}: ?(?P<file>\d{8}-[^<>\n]+?)| ?attached: (?P<named>[^<>\n]+?)) ?>\Z"
    r"|\A(?:image|video|audio|sticker|GIF|document|Contact card) omitted\Z"
)
_END_TO_END = (
    "end-to-end|Ende-zu-Ende|extremo a extremo|bout en bout|ponta a ponta|ponto a ponto|сквозным|uçtan uca"
)
_ENCRYPTED = re.compile(
    r"(?:Messages|Nachrichten|Los mensajes|Les messages|I messaggi|As mensagens|Berichten|Сообщения|Mesajlar)"
    rf" [^.?!\n]{{0,120}}(?:{_END_TO_END})(?:[^?!\n]*(?:WhatsApp|this chat|Tap )[^?!\n]*| encryption\.)"
)
_GROUP_CREATED = re.compile(r'(?!I ).{1,100} created (?:this group|group ["“].+["”])')


class Bodies:
    """Cleans the message bodies of one transcript, and collects the names of its attachments."""

    def __init__(self, needs_marks: bool) -> None:
        self._needs_marks = needs_marks
        self._have_typed: set[str] = set()
        self._group: str | None = None
        self.attachments: set[str] = set()
        self._labels = set(_LABELS)

    def android(self, body: str) -> str | Drop:
        body = _unedited(body)
        first, _, caption = body.partition("\n")
        first = first.rstrip(" ")
        if _LEFT_OUT.fullmatch(first):
            return _typed(caption) or Drop.MEDIA
        if first.endswith(")") and (attached := _ATTACHED.fullmatch(first)):
            file, (second, _, rest) = attached["file"], caption.partition("\n")
            is_repeated = second.rstrip(" ") in (file, file.rpartition(".")[0])
            if _APP_FILE_NAME.fullmatch(file):
                self._labels.add(attached["label"])
            if attached["mark"] or is_repeated or attached["label"] in self._labels:
                self.attachments.add(file)
                names_document = is_repeated or (file.startswith("DOC-") and _DOCUMENT.fullmatch(second))
                return _typed(rest if names_document else caption) or Drop.MEDIA
        return Drop.CALL if body in _CALLS else _stand_in(body) or _typed(body)

    def ios(self, body: str, line_is_marked: bool) -> str | Drop:
        body = _unedited(body)
        if MARK not in body:
            return _typed(body)
        if stand_in := _stand_in(body):
            return stand_in
        media = _IOS_MEDIA.search(body)
        caption, _, marker = body.rpartition(MARK)
        # A line with a mention is marked too, and what follows its last mark is no short phrase.
        if media or (line_is_marked and re.fullmatch(r"[^@\n\u2068\u2069]{2,40}", marker)):
            file = media and media["file"]
            if file:
                self.attachments.add(file)
            caption = caption.strip()
            is_name = _DOCUMENT.fullmatch(caption) or (file and caption and file.endswith(caption))
            return Drop.MEDIA if is_name or f"• {MARK}" in caption else _typed(caption) or Drop.MEDIA
        return Drop.NOTICE if body.startswith(MARK) and not body.startswith(f"{MARK}@") else _typed(body)

    def unmarked(self, speaker: str, text: str) -> str | Drop:
        """What is left of a text that passed for typed, once the app's words are known without their mark."""
        if self._needs_marks:
            return text
        if not self._have_typed and _GROUP_CREATED.fullmatch(text):
            self._group = speaker
        if speaker == self._group or (speaker not in self._have_typed and _ENCRYPTED.fullmatch(text)):
            return Drop.NOTICE
        self._have_typed.add(speaker)
        if text.endswith((">", "omitted")) and (media := _UNMARKED_MEDIA.search(text)):
            self.attachments.update(filter(None, media.groups()))
            caption = text[: media.start()].strip(f"{MARK} \n")
            return Drop.MEDIA if not caption or _DOCUMENT.fullmatch(caption.partition(" • ")[0]) else caption
        return text


def _unedited(body: str) -> str:
    return _EDITED.sub("", body) if body.endswith(">") else body


def _stand_in(body: str) -> Drop | None:
    """Only a whole body counts, because people quote these phrases too."""
    bare = body.lstrip(MARK)
    if bare.rstrip(". ").casefold() in _DELETED:
        return Drop.DELETED
    poll = _POLL.fullmatch(bare)
    is_poll = poll and poll[1].isupper() and poll[2].isupper()
    return Drop.POLL if is_poll or _LOCATION.fullmatch(bare) or _EVENT.match(bare) else None


def _typed(text: str) -> str:
    return (_MENTION.sub(r"@\1", text) if "@" in text else text).strip(f"{MARK} \n")
