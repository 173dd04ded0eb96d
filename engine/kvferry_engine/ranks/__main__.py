"""The process of a rank other than 0. Its one argument is the descriptor of its lifeline."""

import ctypes
import signal
import sys

from kvferry_engine.ranks.link import Link

_PR_SET_PDEATHSIG = 1

# This reaches a process that is stopped, too. If rank 0 is gone already, the lifeline says so.
ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
# A terminal signals every process of a job, but when to end is for rank 0 to say. It started us with these blocked.
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_SETMASK, ())

from kvferry_engine.ranks.member import main  # noqa: E402 (it takes seconds)

main(Link(int(sys.argv[1])))
