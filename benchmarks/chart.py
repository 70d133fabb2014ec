"""Renders a grouped horizontal bar chart as SVG."""

from html import escape

_BAR_HEIGHT = 16
_GROUP_GAP = 12
_LEFT_MARGIN = 90
_MAX_BAR_WIDTH = 440


def render_bar_chart(groups: dict[str, dict[str, float]], unit: str) -> str:
    """Return the SVG text for `groups`. The first bar of each group, packtrain's, is highlighted."""
    scale = _MAX_BAR_WIDTH / max(value for bars in groups.values() for value in bars.values())
    top = 32
    elements = [f'<text x="{_LEFT_MARGIN}" y="20" font-weight="bold">{escape(unit)}</text>']
    for group, bars in groups.items():
        elements.append(f'<text x="{_LEFT_MARGIN - 8}" y="{top + 12}" text-anchor="end">{escape(group)}</text>')
        for index, (name, value) in enumerate(bars.items()):
            color = "#9aa5b1" if index else "#1f6feb"
            width = round(value * scale)
            elements.append(
                f'<rect x="{_LEFT_MARGIN}" y="{top}" width="{width}" height="{_BAR_HEIGHT - 2}" fill="{color}"/>'
            )
            elements.append(f'<text x="{_LEFT_MARGIN + width + 6}" y="{top + 12}">{value:,.0f} {escape(name)}</text>')
            top += _BAR_HEIGHT
        top += _GROUP_GAP
    size = f'width="{_LEFT_MARGIN + _MAX_BAR_WIDTH + 130}" height="{top}"'
    svg_header = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([svg_header, f'<rect {size} fill="white"/>', *elements, "</svg>\n"])
