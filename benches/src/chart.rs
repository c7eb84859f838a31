//! Slowdown against the size of Clear, as SVG. Both axes are logarithmic.

use std::ops::Range;

const COLOURS: [&str; 3] = ["#0072b2", "#d55e00", "#666666"];
/// The plot's edges: left to right, and bottom to top.
const ACROSS: Range<f64> = 70.0..610.0;
const UP: Range<f64> = 340.0..50.0;

/// One line of a chart.
pub struct Series {
    /// Its entry in the legend.
    pub name: String,
    /// Pages, and the slowdown.
    pub points: Vec<(usize, f64)>,
    /// It was not measured in this run, and is drawn dashed.
    pub is_quoted: bool,
}

/// The chart, which must have two different sizes.
pub fn svg(title: &str, all: &[Series]) -> String {
    let points = || all.iter().flat_map(|series| &series.points);
    let mut sizes: Vec<_> = points().map(|point| point.0).collect();
    sizes.sort_unstable();
    sizes.dedup();
    let decades = points()
        .map(|point| point.1.log10().ceil())
        .fold(1.0, f64::max);
    let [least, most] = [sizes[0], sizes[sizes.len() - 1]].map(|pages| (pages as f64).ln());
    let place = |share: f64, edges: Range<f64>| edges.start + share * (edges.end - edges.start);
    let x = |pages: usize| place(((pages as f64).ln() - least) / (most - least), ACROSS);
    let y = |slowdown: f64| place(slowdown.log10() / decades, UP);
    let text = |(x, y): (f64, f64), anchor: &str, words: &str| {
        format!(r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}">{words}</text>"#)
    };

    let mut parts = vec![
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 400" font-family="sans-serif" font-size="13">"#.into(),
        r#"<rect width="640" height="400" fill="white"/>"#.into(),
        text((320.0, 25.0), "middle", title),
        text((340.0, 385.0), "middle", "Clear, in 4 KiB pages"),
    ];
    parts.extend((sizes.iter()).map(|&size| text((x(size), 362.0), "middle", &size.to_string())));
    for slowdown in (0..)
        .map(|n| 10f64.powi(n))
        .take_while(|s| s.log10() <= decades)
    {
        let (y, Range { start, end }) = (y(slowdown), ACROSS);
        parts.push(format!(
            r##"<path d="M{start} {y:.0}H{end}" stroke="#ddd"/>"##
        ));
        parts.push(text(
            (start - 10.0, y + 4.0),
            "end",
            &format!("{slowdown}x"),
        ));
    }
    for ((series, colour), row) in all.iter().zip(COLOURS.iter().cycle()).zip(0..) {
        let mut points = series.points.clone();
        points.sort_by_key(|point| point.0);
        let places: Vec<_> = points.iter().map(|&(pages, s)| (x(pages), y(s))).collect();
        let line: Vec<_> = places
            .iter()
            .map(|(x, y)| format!("{x:.0} {y:.0}"))
            .collect();
        let (dashes, fill) = if series.is_quoted {
            ("5", "white")
        } else {
            ("none", *colour)
        };
        let legend = 70.0 + 20.0 * f64::from(row);
        parts.push(format!(
            r#"<path d="M{}M330 {legend}h30" fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"/>"#,
            line.join("L")
        ));
        parts.extend(places.iter().map(|(x, y)| {
            format!(r#"<circle cx="{x:.0}" cy="{y:.0}" r="4" fill="{fill}" stroke="{colour}"/>"#)
        }));
        parts.push(text((368.0, legend + 4.0), "start", &series.name));
    }
    parts.join("\n") + "\n</svg>\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn points_lie_on_logarithmic_axes() {
        let series = Series {
            name: "ours".into(),
            points: vec![(4096, 1.0), (256, 100.0), (1024, 10.0)],
            is_quoted: false,
        };
        assert!(svg("", &[series]).contains(r#"d="M70 50L340 195L610 340M"#));
    }
}
