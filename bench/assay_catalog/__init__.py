"""What a record is written with. docs/catalog.md explains how to write one."""
