"""Everything around the compiled programs: configs, the trainer, files and commands."""
