"""Generated traffic: a schedule is plain data, sending it records a history, and a pure function checks that."""
