"""Links bytecode to Python generators that the scheduler runs, and explains how they fail."""
