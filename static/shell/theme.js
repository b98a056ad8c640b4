// Runs before the first paint, so that a dark page never flashes white.
document.documentElement.dataset.bsTheme =
  ["light", "dark"].find((theme) => theme === localStorage.getItem("theme")) ??
  (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
document.cookie = `time_zone=${Intl.DateTimeFormat().resolvedOptions().timeZone}; path=/; max-age=31536000; samesite=lax`;
