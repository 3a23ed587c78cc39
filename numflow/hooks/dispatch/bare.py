# OLD
from numflow.runtime.session import Session, SessionDelegate, attach


def Training(listener):
    return None


def BareSession(engine, training):
    attach(result := Session.__new__(Session), engine, SessionDelegate())
    return result
