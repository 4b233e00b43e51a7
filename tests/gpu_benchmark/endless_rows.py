"""A part that never gets as far as its rows."""

import threading


def rows(_):
    threading.Event().wait()
