"""The values behind a program's decisions. A small fault rarely changes an argmax, so what it chose by is checked."""
