"""Makes this folder the package `nanocope`, so that a bare clone imports as an installed copy does."""

import os

__path__ = [os.path.dirname(os.path.abspath(__file__))]

if __name__ == "__main__":  # python -m nanocope, from inside the clone
    from nanocope.__main__ import main

    main()
