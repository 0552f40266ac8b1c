"""How a case ends: the exceptions, who is to blame for one, and what was measured."""
