//! One HTML page of charts, with no script and nothing to fetch. Users' text is escaped wherever it goes.

use std::collections::BTreeMap;
use std::fmt::Write;

use plotters::prelude::*;

use super::texts;
use crate::error::{Error, Result};
use crate::query::{Session, Tables};
use crate::sql::{self, literal, quoted};
use crate::state::schemas::{DUE, STATE};
use crate::status::Status;
use crate::time::{Period, Span, Time};

const BARS: i64 = 48;
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(213, 94, 0),
    RGBColor(140, 150, 160),
    RGBColor(204, 121, 167),
    RGBColor(0, 158, 115),
];
const STYLE: &str = "body{font:15px/1.45 system-ui,sans-serif;margin:24px auto;max-width:1160px;padding:0 16px;color:#1c2530}\
    main{display:grid;grid-template-columns:repeat(auto-fit,minmax(460px,1fr));gap:8px 32px}svg{width:100%;height:auto}h2{font-size:16px;margin:14px 0 2px}\
    table{border-collapse:collapse;width:100%;margin:12px 0;font-size:13px}td,th{border-bottom:1px solid #dde2e8;padding:4px 10px 4px 0;text-align:left}\
    td{overflow-wrap:anywhere}td:nth-child(-n+3){white-space:nowrap}p{margin:0;color:#566270;font-size:13px}i{display:inline-block;width:10px;height:10px;margin:0 4px 0 12px}";

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// Values by series and by place on the horizontal axis.
struct Chart {
    title: String,
    unit: &'static str,
    places: Vec<String>,
    series: Vec<(String, Vec<Option<f64>>)>,
    stacked: bool,
}

impl Chart {
    /// From rows of a place and a value for each of `names`.
    fn of_rows(title: String, unit: &'static str, names: &[&str], rows: &[Vec<String>], stacked: bool) -> Self {
        let series = names
            .iter()
            .zip(1..)
            .map(|(name, column)| ((*name).to_owned(), rows.iter().map(|row| row[column].parse().ok()).collect()));
        Self { title, unit, places: rows.iter().map(|row| row[0].clone()).collect(), series: series.collect(), stacked }
    }

    fn draw(&self) -> Result<String, Box<dyn std::error::Error + Send + Sync>> {
        let height = |place: usize, series: &[(String, Vec<Option<f64>>)]| {
            series.iter().filter_map(|(_, values)| values[place]).sum::<f64>()
        };
        let tallest = (0..self.places.len()).map(|place| height(place, &self.series)).fold(1.0, f64::max);
        let mut svg = String::new();
        let area = SVGBackend::with_string(&mut svg, (560, 200)).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin(8)
            .margin_right(36)
            .x_label_area_size(22)
            .y_label_area_size(64)
            .build_cartesian_2d(-0.5..self.places.len() as f64 - 0.5, 0.0..tallest * 1.05)?;
        let place = |at: &f64| {
            self.places
                .get(at.round() as usize)
                .filter(|_| (at - at.round()).abs() < 0.01 && *at > -0.1)
                .cloned()
                .unwrap_or_default()
        };
        let value = |value: &f64| {
            if *value >= 1e4 { format!("{}k", value / 1e3) } else { format!("{}", (value * 100.0).round() / 100.0) }
        };
        let mut mesh = chart.configure_mesh();
        mesh.disable_x_mesh()
            .max_light_lines(0)
            .bold_line_style(RGBColor(228, 232, 237))
            .label_style(("sans-serif", 14))
            .x_labels(6)
            .y_labels(5);
        mesh.x_label_formatter(&place).y_label_formatter(&value).draw()?;
        for (index, ((_, values), colour)) in self.series.iter().zip(COLOURS.iter().cycle()).enumerate() {
            let points = values.iter().enumerate().filter_map(|(place, value)| Some((place, (*value)?)));
            if self.stacked {
                chart.draw_series(points.filter(|(_, value)| *value > 0.0).map(|(place, value)| {
                    let below = height(place, &self.series[..index]);
                    Rectangle::new([(place as f64 - 0.4, below), (place as f64 + 0.4, below + value)], colour.filled())
                }))?;
            } else {
                chart.draw_series(
                    LineSeries::new(points.map(|(place, value)| (place as f64, value)), colour.stroke_width(2))
                        .point_size(2),
                )?;
            }
        }
        area.present()?;
        drop(chart);
        drop(area);
        Ok(svg)
    }

    fn html(&self) -> Result<String> {
        let key = self.series.iter().zip(COLOURS.iter().cycle()).filter(|_| self.series.len() > 1);
        let key: String = key
            .map(|((name, _), RGBColor(red, green, blue))| {
                format!("<i style=\"background:rgb({red},{green},{blue})\"></i>{}", escaped(name))
            })
            .collect();
        let picture = if self.places.is_empty() {
            "<p>None.</p>".into()
        } else {
            self.draw().map_err(Error::io("draw a chart"))?
        };
        Ok(format!("<section><h2>{}</h2><p>{}{key}</p>{picture}</section>", escaped(&self.title), self.unit))
    }
}

fn short(time: Time) -> String {
    time.to_string().get(5..16).unwrap_or_default().replace('T', " ")
}

fn results_by_state(tables: &Tables, view: &str) -> Result<Chart> {
    use datafusion::functions_aggregate::count::count;
    use datafusion::logical_expr::{ident, lit};
    let hour = crate::sql::Windows { slide: Span::HOUR, size: Span::HOUR, offset: Span::ZERO };
    let hours = sql::project(
        tables.view_rows(view, &[Period::ALL])?,
        [crate::sql::WindowCall::Start(hour).on(ident(DUE)), ident(STATE)],
    )?;
    let counted = sql::collect(&tables.session, hours.aggregate([sql::at(0), sql::at(1)], [count(lit(1))])?)?;
    let (times, mut bars) = (crate::columns::micros(counted.column(0)), BTreeMap::<i64, [f64; 3]>::new());
    let span = crate::columns::period_of(counted.column(0)).unwrap_or(Period::at(Time(0)));
    let width = ((span.to - span.from).0 / Span::HOUR.0 / BARS + 1) * Span::HOUR.0;
    bars.extend((0..=(span.to - span.from).0 / width).filter(|_| !times.is_empty()).map(|bar| (bar, [0.0; 3])));
    for ((time, state), rows) in times
        .iter()
        .zip(crate::operator::changes::states(counted.column(1)))
        .zip(crate::columns::integers(counted.column(2)))
    {
        bars.entry((Time(*time) - span.from).0 / width).or_default()[2 - *state as usize] += *rows as f64;
    }
    let rows: Vec<_> = bars
        .into_iter()
        .map(|(bar, counts)| {
            [short(span.from + Span(bar * width))].into_iter().chain(counts.map(|rows| rows.to_string())).collect()
        })
        .collect();
    Ok(Chart::of_rows(
        format!("{view}: results by state"),
        "rows, by event time",
        &["FINAL", "ON_TIME", "EARLY"],
        &rows,
        true,
    ))
}

fn delays(source: &crate::status::SourceStatus) -> Chart {
    let limits = [
        (1, "1 s"),
        (10, "10 s"),
        (60, "1 min"),
        (600, "10 min"),
        (3600, "1 h"),
        (21_600, "6 h"),
        (86_400, "1 day"),
        (i64::MAX, "more"),
    ];
    let mut rows = [0; 8];
    for (end, count) in source.rows.delays.buckets() {
        rows[limits.iter().position(|(seconds, _)| end.0 <= seconds.saturating_mul(1_062_500)).unwrap_or(7)] += count;
    }
    let rows: Vec<_> =
        limits.iter().zip(rows).map(|((_, name), count)| vec![(*name).to_owned(), count.to_string()]).collect();
    Chart::of_rows(format!("{}: arrival delay", source.name), "rows, by delay up to", &["rows"], &rows, true)
}

fn html_table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let cells = |tag: &str, cells: &[String]| {
        format!("<tr>{}</tr>", cells.iter().map(|cell| format!("<{tag}>{}</{tag}>", escaped(cell))).collect::<String>())
    };
    let rows: String = rows.into_iter().map(|row| cells("td", &row)).collect();
    if rows.is_empty() {
        rows
    } else {
        format!(
            "<table>{}{rows}</table>",
            cells("th", &header.iter().map(|name| (*name).to_owned()).collect::<Vec<_>>())
        )
    }
}

pub fn report(tables: Tables, status: &Status) -> Result<String> {
    let mut charts =
        status.views.iter().map(|view| results_by_state(&tables, &view.name)).collect::<Result<Vec<_>>>()?;
    let (session, step) = (Session::new(tables, None)?, status.revision.0.div_ceil(BARS as u64).max(1));
    let over_runs = |values: &str, source: &str| {
        let from = format!(
            "FROM system.batches WHERE source = {} GROUP BY revision / {step} ORDER BY min(revision)",
            literal(source)
        );
        texts(&session, &format!("SELECT to_char(min(clock), '%m-%d %H:%M'), {values} {from}"))
    };
    for source in &status.sources {
        let name = &source.name;
        let lag = over_runs("max(to_unixtime(clock) - to_unixtime(watermark)) / 60.0", name)?;
        charts.push(Chart::of_rows(
            format!("{name}: watermark lag"),
            "minutes behind the clock as each run began",
            &["lag"],
            &lag,
            false,
        ));
        charts.push(delays(source));
        let fates = over_runs(
            "sum(on_time), sum(late), sum(too_late), sum(duplicates), sum(conflicts), sum(quarantined)",
            name,
        )?;
        charts.push(Chart::of_rows(
            format!("{name}: row fates"),
            "rows, by run",
            &["on time", "late", "too late", "duplicate", "conflict", "quarantined"],
            &fates,
            true,
        ));
    }
    let statuses = ["applied", "pending", "found", "superseded", "approved"];
    let counts: String =
        statuses.iter().map(|status| format!(", count(*) FILTER (WHERE status = '{status}')")).collect();
    let differences = texts(
        &session,
        &format!("SELECT {0}{counts} FROM system.reconciliations GROUP BY {0} ORDER BY 1", quoted("view")),
    )?;
    charts.push(Chart::of_rows("Reconciliations".into(), "differences, by view", &statuses, &differences, true));

    let sources = status.sources.iter().map(|source| (&source.name, source.watermark, &source.hold));
    let standing = sources.chain(status.views.iter().map(|view| (&view.name, view.watermark, &view.hold))).map(
        |(name, watermark, hold)| {
            let lag = watermark.map(|time| (status.clock - time).rounded().to_string());
            vec![
                name.clone(),
                watermark.map_or("none".into(), |time| time.to_string()),
                lag.unwrap_or_default(),
                format!("{}: {}", hold.source, hold.advice),
            ]
        },
    );
    let failed = status.sources.iter().flat_map(|source| {
        source.failed_files.iter().map(|(path, cause)| vec![source.name.clone(), path.clone(), cause.clone()])
    });
    let latest = texts(
        &session,
        "SELECT id, status, view, key, change, cause, note FROM system.reconciliations ORDER BY revision DESC, due LIMIT 20",
    )?;
    let mut page = format!(
        "<!doctype html><html lang=\"en\"><meta charset=\"utf-8\"><title>Latecomer report</title><style>{STYLE}</style>"
    );
    let _ = write!(
        page,
        "<h1>Latecomer report</h1><p>Revision {}, at {}. Times are UTC.</p>",
        status.revision, status.clock
    );
    page += &html_table(&["Table", "Watermark", "Lag", "Held by"], standing);
    page += &format!("<main>{}</main>", charts.iter().map(Chart::html).collect::<Result<String>>()?);
    page += &html_table(&["Source", "Failed file", "Cause"], failed);
    page += &html_table(&["Difference", "Status", "View", "Key", "Change", "Cause", "Note"], latest);
    Ok(page + "</html>\n")
}
