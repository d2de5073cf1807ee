// Remembers a viewer's choices in the browser, such as the theme.

// Storage is denied in some frames and private windows. Then a choice lasts until the page is closed.
const kept = {};
function keep(store, name, value) {
  if (value !== undefined) kept[name] = value;
  try {
    if (value !== undefined) window[store].setItem(name, value);
    return window[store].getItem(name);
  } catch {
    return kept[name];
  }
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

// With no argument, it applies the viewer's last choice, or else the system's theme.
function applyTheme(chosen) {
  const theme = keep("localStorage", "rankwatch-theme", chosen) ?? (prefersDark.matches ? "dark" : "light");
  document.documentElement.dataset.theme = theme;
  byId("theme").textContent = theme === "dark" ? "Light" : "Dark";
}

const otherTheme = () => (document.documentElement.dataset.theme === "dark" ? "light" : "dark");
