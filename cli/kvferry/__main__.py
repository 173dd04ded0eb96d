"""`python -m kvferry`, which is how `kvferry serve` starts its children."""

from kvferry.main import main

main()
