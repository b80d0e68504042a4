"""Shows trials and curves as text, HTML and GIFs. It reads no run's files and runs no model."""
