"""As much of the protobuf encoding as CRIU's requests need: whole numbers, strings and messages."""

from collections.abc import Iterable

Fields = Iterable[tuple[int, int | str | bytes]]

_VARINT, _BYTES = 0, 2


def _varint(number: int) -> bytes:
    number &= (1 << 64) - 1
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def encode(fields: Fields) -> bytes:
    message = b""
    for number, value in fields:
        if isinstance(value, int):
            message += _varint(number << 3 | _VARINT) + _varint(value)
        else:
            data = value.encode() if isinstance(value, str) else value
            message += _varint(number << 3 | _BYTES) + _varint(len(data)) + data
    return message


class Message:
    """A field that is absent reads as zero or empty."""

    def __init__(self, data: bytes) -> None:
        self.numbers: dict[int, int] = {}
        self.strings: dict[int, bytes] = {}
        self._data, self._at = data, 0
        while self._at < len(data):
            key, value = self._take_varint(), self._take_varint()
            if key & 7 == _VARINT:
                self.numbers[key >> 3] = value
            else:
                self.strings[key >> 3] = data[self._at : self._at + value]
                self._at += value

    def _take_varint(self) -> int:
        value = shift = 0
        while True:
            byte = self._data[self._at]
            self._at += 1
            value |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                return value

    def number(self, field: int) -> int:
        return self.numbers.get(field, 0)

    def string(self, field: int) -> bytes:
        return self.strings.get(field, b"")
