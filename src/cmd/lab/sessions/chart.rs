//! Turns a second against the number of sessions, for a terminal or as SVG.

use std::fmt;

use plotters::prelude::*;

const COLUMNS: usize = 64;
const ROWS: usize = 16;
const SVG_PIXELS: (u32, u32) = (760, 440);
/// Okabe and Ito's colours, which stay apart for colour-blind readers.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

pub struct Chart<'a> {
    pub title: &'a str,
    /// Each curve's name and its points, in order of sessions.
    pub curves: Vec<(&'a str, Vec<(u32, f64)>)>,
}

impl Chart<'_> {
    /// Both axes start at 0, and end here.
    fn corner(&self) -> (u32, f64) {
        let points = self.curves.iter().flat_map(|(_, points)| points);
        points.fold((1, 0.01), |(right, top), &(x, y)| (x.max(right), y.max(top)))
    }

    pub fn svg(&self) -> anyhow::Result<String> {
        let mut text = String::new();
        self.plot(&SVGBackend::with_string(&mut text, SVG_PIXELS).into_drawing_area())?;
        Ok(text)
    }

    fn plot(&self, area: &DrawingArea<SVGBackend, plotters::coord::Shift>) -> anyhow::Result<()> {
        let ((right, top), font) = (self.corner(), ("sans-serif", 16));
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(area)
            .caption(self.title, ("sans-serif", 22))
            .margin(16)
            .x_label_area_size(44)
            .y_label_area_size(48)
            .build_cartesian_2d(0..right + right.div_ceil(30), 0.0..top * 1.1)?;
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(1).label_style(font).x_desc("Sessions").draw()?;
        for ((name, points), &colour) in self.curves.iter().zip(COLOURS.iter().cycle()) {
            let style = colour.filled().stroke_width(2);
            chart
                .draw_series(LineSeries::new(points.iter().copied(), style).point_size(3))?
                .label(name.replace(char::is_control, " "))
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
        }
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::LowerLeft).label_font(font);
        legend.background_style(WHITE.mix(0.8)).draw()?;
        Ok(area.present()?)
    }
}

/// Each curve has a letter: a capital where it was measured, and a small one between.
impl fmt::Display for Chart<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (right, top) = self.corner();
        let column_of = |sessions: u32| sessions as usize * COLUMNS / right as usize;
        let row_of = |turns: f64| (turns / top * ROWS as f64).round() as usize;
        let lettered: Vec<_> = self.curves.iter().zip(('A'..='Z').cycle()).collect();
        let mut grid = [[' '; COLUMNS + 1]; ROWS + 1];
        for &((_, points), letter) in lettered.iter().rev() {
            for (from, to) in points.iter().zip(&points[1..]) {
                let columns = column_of(from.0)..column_of(to.0);
                for (step, column) in columns.clone().enumerate().step_by(2) {
                    let turns = from.1 + (to.1 - from.1) * step as f64 / columns.len() as f64;
                    grid[row_of(turns)][column] = letter.to_ascii_lowercase();
                }
            }
            points.iter().for_each(|&(x, y)| grid[row_of(y)][column_of(x)] = letter);
        }
        writeln!(f, "{}", self.title)?;
        for (row, cells) in grid.iter().enumerate().rev() {
            let label = (row % 4 == 0).then(|| format!("{:.2}", top * row as f64 / ROWS as f64));
            writeln!(
                f,
                "{:>8} |{}",
                label.unwrap_or_default(),
                String::from_iter(cells).trim_end()
            )?;
        }
        let mut labels = String::new();
        for &(sessions, _) in self.curves.first().map_or(&[][..], |(_, points)| points) {
            if labels.is_empty() || labels.len() < column_of(sessions) {
                labels = format!("{labels:0$}{sessions}", column_of(sessions));
            }
        }
        writeln!(f, "{:>9}+{}\n{:10}{labels} sessions", "", "-".repeat(COLUMNS + 1), "")?;
        lettered.iter().try_for_each(|((name, _), letter)| writeln!(f, "{letter:>11}  {name}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn points_stand_at_their_values_and_names_stay_text() {
        let curves = vec![("<b>&", vec![(16, 1.0), (64, 4.0)]), ("x", vec![(16, 2.0), (64, 0.0)])];
        let chart = Chart { title: "Turns", curves };
        let text = chart.to_string();
        let find = |label: &str, letter| {
            text.lines().find_map(|line| line.trim_start().strip_prefix(label))?.find(letter)
        };
        assert_eq!([find("1.00 |", 'A'), find("4.00 |", 'A')], [Some(16), Some(64)], "{text}");
        assert_eq!([find("2.00 |", 'B'), find("0.00 |", 'B')], [Some(16), Some(64)], "{text}");
        let svg = chart.svg().unwrap();
        assert!(svg.contains("&lt;b&gt;&amp;") && svg.trim_end().ends_with("</svg>"));
    }
}
