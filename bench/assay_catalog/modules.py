from .record import Record

RECORDS: list[Record] = []
