columns:
  flac: {audio: true, store: duration}
  txt: {required: true}
