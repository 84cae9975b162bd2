//! Bars with whiskers, as SVG.

use std::fmt::Write;

use crate::spread::Spread;
use crate::{Args, Result};

const LABELS: f64 = 290.0;
const LONGEST: f64 = 380.0;
const ROW: usize = 24;

/// A bar whose label names gpulease stands out.
pub fn bars(args: &Args, name: &str, title: &str, bars: &[(String, Spread)]) -> Result<()> {
    let (height, most) = (ROW * (bars.len() + 2), bars.iter().map(|(_, bar)| bar.most).fold(0.0, f64::max));
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 740 {height}' width='740' font-family='sans-serif' \
         font-size='13' role='img'>\n<title>{title}</title>\n<rect width='100%' height='100%' fill='white'/>\n\
         <text x='10' y='20' font-weight='bold'>{title}</text>\n"
    );
    for (row, (label, bar)) in bars.iter().enumerate() {
        let [least, median, end] = [bar.least, bar.median, bar.most].map(|it| LABELS + it / most * LONGEST);
        let (y, digits) = (ROW * (row + 2), if bar.median < 100.0 { 1 } else { 0 });
        let colour = if label.contains("gpulease") { "#2f7ed8" } else { "#b4b4b4" };
        writeln!(
            svg,
            "<text x='{}' y='{y}' dy='4' text-anchor='end'>{label}</text>\
             <path d='M{LABELS} {y}H{median:.1}' stroke='{colour}' stroke-width='17'/>\
             <path d='M{least:.1} {y}H{end:.1}' stroke='black'/>\
             <text x='{end:.1}' y='{y}' dx='6' dy='4'>{:.digits$}</text>",
            LABELS - 8.0,
            bar.median
        )?;
    }
    std::fs::create_dir_all(&args.plots)?;
    Ok(std::fs::write(args.plots.join(format!("{name}.svg")), svg + "</svg>\n")?)
}
