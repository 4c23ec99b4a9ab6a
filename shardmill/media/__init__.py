"""Parse and decode image, audio and video files, for validation rules, the HTML report and the loader."""
