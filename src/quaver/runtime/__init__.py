"""Running compiled programs: the engine, its thread team and the code cache."""
