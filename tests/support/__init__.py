"""What the tests share: the oracle, the cases, and surroundings that expose a stray access."""
